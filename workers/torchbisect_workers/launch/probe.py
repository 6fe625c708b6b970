"""One probe from its order to its end: variables, launch, and the logs that are kept."""

import glob
import json
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from torchbisect_workers import revisions, temporary
from torchbisect_workers import variables as rules
from torchbisect_workers.blobs import Blobs
from torchbisect_workers.envs import Cache, Environment
from torchbisect_workers.envs.environment import write_json
from torchbisect_workers.errors import InfraError, UntestableError
from torchbisect_workers.folders import (
    OVERLAY_ERRORS,
    Folders,
    View,
    can_mount,
    download_caches,
    linked_from,
    opened,
    repository_of,
)
from torchbisect_workers.inside import compiler_hook, pytest_hook, recorders, watching
from torchbisect_workers.inside.protocol import (
    IMPORT_SECONDS,
    Broken,
    Call,
    Order,
    Report,
    Verdict,
    Warm,
)
from torchbisect_workers.launch import cold, hooks, logs, suite, warm
from torchbisect_workers.launch.candidates import Room
from torchbisect_workers.launch.channel import Channel
from torchbisect_workers.machine import memory_limit
from torchbisect_workers.orders import (
    Candidate,
    Commands,
    Host,
    NodeShare,
    ProbeOrder,
    Reuse,
    Script,
    WarmPlan,
)
from torchbisect_workers.redact import redact, secrets_of
from torchbisect_workers.types import OUT_MARK, UNSEEN_TESTS, ProbeEnd, RankEnd, RanTest, digest_of

PORT_TRIES = 3
KEPT_TEXT = 200_000  # of one traceback
NEARLY_FULL = 4 << 20
DIED = "a warm process died"


class NeedsOverlayError(Exception):
    """The order's edits cannot be made in a warm rank's memory."""


@dataclass(frozen=True)
class ProbeLaunch:
    order: ProbeOrder
    host: Host
    env: Environment
    root: Path  # of the repro's files
    folder: Path  # for logs and outputs
    accelerators: Sequence[str] = ()
    span: NodeShare | None = None
    stop: Callable[[], bool] = lambda: False

    @property
    def work(self) -> Path:
        return self.host.cache / "work" / self.order.session

    @property
    def scratch(self) -> Path:
        return self.work / f"{self.order.id}-{self.span.position if self.span else 0}"

    @property
    def _layer(self) -> Path:
        return self.scratch.with_name(f"{self.scratch.name}-revision")

    @property
    def _temporary(self) -> Path:
        """A candidate's. It must be short enough to hold a socket."""
        return temporary.sockets_of(f"{self.order.session}-{self.scratch.name}")

    @property
    def _tests(self) -> Path:
        return self.scratch / "tests"

    @property
    def _workdir(self) -> Path:
        return (self.root / self.order.workdir).resolve()

    @property
    def _is_alone(self) -> bool:
        return self.order.candidate is not None and self.order.candidate.among is None

    @cached_property
    def _common(self) -> list[Path]:
        """The folders that probes are meant to share."""
        variables = {**self.base_variables(), **self.order.variables}
        tools = (self.host.cache, self.work, self.folder, temporary.sockets_of(self.order.session))
        caches = download_caches(variables, self._workdir)
        return [*tools, *self.order.shared, *(p for p in caches if OUT_MARK not in str(p))]

    def _choose_folders(self) -> Iterator[Folders]:
        """The ways to give the probe its own folders, the best first. Copying is the last."""
        if self._is_alone:
            yield Folders((), (), ())
            return
        laid = revisions.lay(self.order.env.revision, self._workdir, self.host.cache, self._layer)
        own = [self.root]
        if self.order.root:
            own = [
                self._workdir,
                *laid.private,
                *self.order.private,
                *repository_of(self._workdir, self.host.variables.get("HOME", "/")),
            ]
        cache = Cache(self.host.cache, self.host.cache_size)
        made = cache.setup_outputs(self.order.env, self.root / self.order.workdir)
        layers = [*made, *laid.layers]
        for private in ([*own, *linked_from(self._workdir, self._common)], own):
            folders = Folders.of(private, self._common, layers, laid.hidden)
            if can_mount(folders, self.scratch, self.work):
                yield folders
                break
        yield replace(Folders.of(own, self._common, layers, laid.hidden), is_copied=True)

    def base_variables(self) -> dict[str, str]:
        env, shell = self.env, self.host.variables
        variables = {
            **({} if self.span else rules.loopback_variables()),
            **rules.base_variables(shell, env.bin.parent, env.bin, env.scratch),
            **rules.device_variables(self.order.needs.device, self.accelerators),
            **self.order.passed,
        }
        return variables | rules.own_libraries(variables, env.site_packages)

    def warm_up(self) -> None:
        """Start the warm processes' imports, ahead of a probe that is yet to be scheduled."""
        if self.order.warm:
            with suppress(OSError):
                variables = self.base_variables()
                servers = warm.connect(self.order, self.order.warm, self.env, variables, self.work)
                for connection in servers.values():
                    connection.close()

    def run(self) -> ProbeEnd:
        try:
            self.work.mkdir(parents=True, exist_ok=True)
            with suppress(FileExistsError):
                (self.work / "began").touch(exist_ok=False)
            for folders in self._choose_folders():
                end = self._run(folders)
                said = ((self.folder / r.log).read_bytes() for r in end.ranks if r.code)
                if not any(error in text for text in said for error in OVERLAY_ERRORS):
                    break
            return end
        finally:
            for folder in (self.scratch, self._layer, self._temporary):
                shutil.rmtree(folder, ignore_errors=True)

    def _run(self, folders: Folders) -> ProbeEnd:
        why_cold, plan = "", None if self.span else self.order.warm
        for each in dict.fromkeys(filter(None, [plan, plan and plan.without_libraries()])):
            end: ProbeEnd | WarmPlan | str = replace(
                each, stages=self._known_stages() or each.stages
            )
            while isinstance(end, WarmPlan):
                with self._fresh_view(folders) as view:
                    end = self._run_warm(end, view)
            if isinstance(end, ProbeEnd):
                return end
            why_cold = end
        if why_cold and self.order.swap:
            raise NeedsOverlayError(why_cold)
        for _ in range(PORT_TRIES):
            with self._fresh_view(folders) as view:
                cold_end = self._run_cold(view)
            if cold_end:
                if why_cold:
                    note = f"Launched cold: {self._masked(why_cold)}\n"
                    (self.folder / "cold.txt").write_text(note)
                return cold_end
        raise InfraError("other programs keep taking torchrun's port")

    @contextmanager
    def _fresh_view(self, folders: Folders) -> Iterator[View]:
        """The probe's folders, with nothing in them of an earlier launch."""
        for folder in (self.scratch, self.folder):
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
        (self.folder / "out").mkdir()
        with opened(folders, self.folder, self.scratch, self.work) as view:
            yield view

    @property
    def _subject(self) -> str | tuple[str, ...]:
        """The script or the chosen tests, which decide what is imported."""
        program = self.order.program
        return program.path if isinstance(program, Script) else program.tests

    @property
    def _stages_file(self) -> Path:
        order, variables = self.order, dict(self.order.variables)
        if compiler_hook.INTERVENTION in variables:  # a search's many trials import the same
            variables[compiler_hook.INTERVENTION] = ""
        cell = (order.program.words, self._subject, variables, order.needs.ranks)
        return self.work / f"stages-{digest_of(ascii(cell), self.env.key)[:16]}"

    def _known_stages(self) -> tuple[tuple[str, str], ...]:
        """The imports that this cell has been seen to ask for on this build."""
        with suppress(FileNotFoundError):
            return tuple(map(tuple, json.loads(self._stages_file.read_bytes())))
        return ()

    def _run_warm(self, plan: WarmPlan, view: View) -> ProbeEnd | WarmPlan | str:
        """How it ended when launched warm, or the plan to start again with, or why to go cold."""
        cold_message, filled = self._message(view, self.order.reuse), self._words(view)
        message, call = warm.forked_call(self.order, plan, cold_message, self.env.bin, filled)
        # A script that gave up midway once would pay for its own imports twice in every cell.
        target = view.outward(call["target"])
        same = (ascii((target, self._subject)), plan.imports, self.env.key)
        gave_up = self.work / f"cold-{digest_of(*same)[:16]}"
        if gave_up.exists():
            return gave_up.read_text()
        try:
            report = self._ask_warm(plan, message, call)
        except OSError as error:
            return f"a warm process cannot be reached: {error}"
        if isinstance(report, str):
            return report
        if report["ending"] == "refused":
            gave_up.write_text(self._text("refused"))
            return self._text("refused")
        if report["ending"] == "wants":
            if report["failed"]:
                return "a rank failed while another waited for an import"
            words = min(self.scratch.glob("wanted.*")).read_text().split()
            stages = (*plan.stages, *zip(words[::2], words[1::2], strict=True))
            write_json(self._stages_file, stages)
            return replace(plan, stages=stages)
        if report["ending"] == "unswappable":
            return "its edits failed in memory"
        codes = [report["step_code"] or 0, *dict(report["codes"]).values()]
        if min(codes) < 0 and report["ending"] == "exited":
            return "a rank crashed, and a fork can be the cause of that"
        for log in self.scratch.glob("*.log"):
            logs.rewrite(log, warm.without_leak_reports)
        return replace(self._end(message, report, view), launcher="warm")

    def _ask_warm(self, plan: WarmPlan, message: Order, call: Call) -> Report | str:
        """The supervisor's report, or why there is none."""
        servers = warm.connect(self.order, plan, self.env, self.base_variables(), self.work)
        blobs, edited = Blobs(self.host.cache), json.loads(self.order.swap or "[]")
        forking: Warm = {
            "call": call,
            "swap": [{**file, "blob": str(blobs.path(file["blob"]))} for file in edited],
            "site": str(self.env.site_packages),
            "servers": list(map(str, servers)),
        }
        limit = min(IMPORT_SECONDS, max(self.order.timeout, 120))
        with ExitStack() as stack:
            first, *others = [Channel(stack.enter_context(each)) for each in servers.values()]
            # The others are asked first, so that their imports take none of the probe's time.
            for line in (*others, first):
                line.send(
                    {"kind": "run" if line is first else "check", "order": message, "warm": forking}
                )
                verdict: Verdict | None = line.receive(limit)
                if verdict is None:
                    return DIED
                if verdict["objection"]:
                    return verdict["objection"]
            limit = self.order.timeout + cold.CLEAN_UP_SECONDS
            report: Report | Broken | None = first.receive(limit)
        if report is None:
            return DIED
        return report["reason"] if report["ending"] == "broken" else report

    def _run_cold(self, view: View) -> ProbeEnd | None:
        """None if another program took torchrun's port."""
        # Proofs are cold, and compile every kernel.
        message = self._message(view, "nothing" if self.order.reuse == "nothing" else "toolchain")
        if message["script"]:
            message["steps"] = [cold.script_words(self.env.python, message, self.span)]
        report = cold.launch(message, self.stop)
        if report is None:
            raise InfraError("the process that watched the probe was killed")
        if report["ending"] == "broken":
            raise InfraError(f"cannot launch the probe: {report['reason']}")
        if message["script"] and not report["started"] and self._lost_port(message):
            return None
        return self._end(message, report, view)

    def _lost_port(self, message: Order) -> bool:
        return "address already in use" in self._text(f"{message['log']}.log").lower()

    def _words(self, view: View) -> Callable[[str], str]:
        """Turns one of the order's words into what the probe is given."""
        return lambda word: view.inward(word).replace(OUT_MARK, str(self.folder / "out"))

    def _message(self, view: View, reuse: Reuse) -> Order:
        """The order as the supervisor takes it for a cold launch."""
        order, workdir = self.order, view.inward(str(self._workdir))
        if order.candidate and self._is_alone:
            workdir = str(Room(order.candidate, self._temporary, self._workdir).folder)
        log = self.scratch / "watched"
        log.touch()
        message: Order = {
            "scratch": str(self.scratch),
            "workdir": workdir,
            "mounts": view.mounts,
            "began": log.stat().st_mtime_ns,
            "script": None,
            "args": [],
            "steps": [],
            "log": "command",
            "ranks": [],
            "torchrun": False,
            "spans": self.span is not None,
            "timeout": order.timeout,
            "memory": memory_limit(self.host.variables),
            "variables": self._variables(view, workdir),
            "junit": None,
        }
        watch = hooks.watcher_settings(log, self.env, order.package, view.guarded())
        settings = {watching.VARIABLE: watch}
        settings[compiler_hook.VARIABLE] = hooks.compiler_settings(self.env, self.scratch, reuse)
        if order.record:
            site = self.env.site_packages
            settings[recorders.VARIABLE] = hooks.recorder_settings(order.record, self.scratch, site)
        has_hook = hooks.install(self.env)
        if isinstance(program := order.program, Script):
            self._add_script(message, program, view)
        else:
            chosen = (program.tests, program.tests_done)
            settings[pytest_hook.VARIABLE] = suite.settings(self._tests, *chosen, workdir)
            message["variables"].update(settings)
            self._add_commands(message, program, view, has_hook=has_hook)
        for name, text in settings.items():  # a rank starts them itself, and its launcher none
            (self.scratch / name).write_bytes(os.fsencode(text))
        return message

    def _variables(self, view: View, workdir: str) -> dict[str, str]:
        order, filled = self.order, self._words(view)
        variables = {
            **{name: view.inward(text) for name, text in self.base_variables().items()},
            **rules.cache_variables(self.scratch),
            **{name: filled(text) for name, text in order.variables.items()},
            "BISECT_DEVICE": order.needs.device,
            "BISECT_OUT": str(self.folder / "out"),
            "PWD": workdir,
        }
        project, folders = order.env.project, list(order.import_folders)
        if view.copies and project and project.install == "editable":
            folders += [root for own in project.folders for root in (f"{own}/src", own)]
        roots = (view.inward(os.path.normpath(self._workdir / folder)) for folder in folders)
        variables |= rules.with_import_folders(variables, roots)
        if revision := order.env.revision:  # ninja would take another's build for this one's
            variables["TORCH_EXTENSIONS_DIR"] = str(self.env.scratch / "extensions" / revision.tree)
        return variables

    def _add_script(self, message: Order, script: Script, view: View) -> None:
        each = self.order.needs.ranks // (self.span.nodes if self.span else 1)
        first = each * self.span.position if self.span else 0
        path = self.root / script.path
        message["script"] = view.inward(str(path.parent.resolve() / path.name))
        if script.candidate:
            self._add_candidate(message, script.candidate, script.path, view)
        message["args"] = list(map(self._words(view), script.args))
        message["log"] = f"launcher{first or ''}"
        message["ranks"] = list(range(first, first + each))
        message["torchrun"] = script.torchrun

    def _add_candidate(self, message: Order, candidate: Candidate, name: str, view: View) -> None:
        room = Room(candidate, self._temporary, self._workdir)
        script = room.write(name, view)
        message["script"] = str(script)
        if candidate.programs is not None:
            downloads = download_caches(message["variables"], self._workdir)
            caches = [self.env.scratch, self.env.base_scratch, *downloads]
            room.confine(script, self.scratch, view, caches, self.order.pass_env)

    def _add_commands(
        self, message: Order, commands: Commands, view: View, *, has_hook: bool
    ) -> None:
        steps = [list(map(self._words(view), words)) for words in commands.words]
        if not has_hook and commands.call and commands.call.is_pytest:
            steps = [suite.with_plugin(commands.call, steps[0], message["variables"], self._tests)]
        message["steps"] = steps
        if commands.junit:
            folder, pattern = self._junit_place(commands.junit, view)
            message["junit"] = folder, pattern, suite.junit_stamps(folder, pattern)

    def _junit_place(self, pattern: str, view: View) -> tuple[str, str]:
        """The folder in which the JUnit files will be found, and their pattern in it."""
        pattern = pattern.replace(OUT_MARK, glob.escape(str(self.folder / "out")))
        path = Path(os.path.realpath(self._workdir / pattern))
        if view.written(path) == path:
            return str(self._workdir), pattern
        folder = self._workdir if path.is_relative_to(self._workdir) else path.parent
        return str(view.written(folder)), str(path.relative_to(folder))

    def _end(self, message: Order, report: Report, view: View) -> ProbeEnd:
        view.keep()
        if view.copies:  # so that tracebacks name the user's files
            for path in (*self.scratch.glob("*.log"), *self.scratch.glob("*.exception")):
                logs.rewrite(path, lambda block: os.fsencode(view.outward(os.fsdecode(block))))
        log = f"{message['log']}.log"
        beside, statuses = suite.unmark(self.scratch / log)
        if report["ending"] == "unrunnable":
            raise InfraError(self._text(log).strip().rpartition("\n")[2])
        if report["ending"] == "crowded":
            raise InfraError("the node ran out of memory, most of which other programs held")
        if report["started"]:
            ranks = self._started_ranks(message, report)
        else:
            stacks = (RankEnd(n, None, log, stack=self._masked(s)) for n, s in report["stacks"])
            ranks = [RankEnd(None, report["step_code"], log), *stacks]
        if any(rank.code for rank in ranks):
            self._check_room()
        named = {rank.log for rank in ranks}
        for path in self.scratch.glob("*.log"):
            if path.name in named or path.stat().st_size:
                logs.keep(path, self.folder, self._masked)
        with suppress(OSError):
            (self.folder / "out").rmdir()
        if self.order.record or compiler_hook.INTERVENTION in self.order.variables:
            hooks.keep_recordings(self.scratch, self.folder, self.span.position if self.span else 0)
        ending = report["ending"]
        assert ending in ("exited", "timeout", "memory")
        end = ProbeEnd(ending, tuple(ranks), report["seconds"], report["peak_kib"] / 1024)
        end = replace(
            self._with_tests(end, message, report),
            cpu_seconds=report["cpu_ms"] / 1000,
            beside_tests=self._masked(beside.decode(errors="replace"))[-KEPT_TEXT:],
            test_statuses=statuses,
        )
        return self._with_watched(end, message["began"], view)

    def _with_watched(self, end: ProbeEnd, began: int, view: View) -> ProbeEnd:
        events, common = hooks.read_events(self.scratch / "watched"), self._common
        if refused := next((event.name for event in events if event.kind == "refused"), None):
            raise UntestableError(
                f"the repro was kept from changing {refused}. This system allows no overlay mounts,"
                " so it works in a copy of its folder, and must name that file by a relative path"
            )
        if self.order.package:
            hooks.check_package(self.order.package, self.env, events, self._workdir)

        def is_outside(path: Path) -> bool:
            is_common = any(path.is_relative_to(folder.resolve()) for folder in common)
            return not (is_common or view.folders.is_private(path))

        command_began = (self.work / "began").stat().st_mtime_ns
        read, left = hooks.outside_files(events, is_outside, command_began, began)
        return replace(end, read_outside=read, left_outside=left)

    def _started_ranks(self, message: Order, report: Report) -> list[RankEnd]:
        codes, stacks, ranks = dict(report["codes"]), dict(report["stacks"]), []
        if report["step_code"] is not None and len(codes) < len(message["ranks"]):
            raise InfraError(f"the launcher ended before its ranks, with {report['step_code']}")
        for number in message["ranks"]:
            exception = self._text(f"rank{number}.exception")
            if len(exception) > KEPT_TEXT:
                exception = f"{exception[: KEPT_TEXT // 2]}\n...\n{exception[-KEPT_TEXT // 2 :]}"
            # A rank that raised and then hung in its shutdown has failed all the same.
            code = codes.get(number, 1 if exception else None)
            stack = self._masked(stacks.get(number, ""))
            log = f"rank{number}" if message["script"] else message["log"]
            ranks.append(RankEnd(number, code, f"{log}.log", exception, stack))
        return ranks

    def _with_tests(self, end: ProbeEnd, message: Order, report: Report) -> ProbeEnd:
        tests = suite.read(self._tests, report["stopped"])
        try:
            if tests is None and message["junit"]:
                tests = suite.read_junit(*message["junit"])
        except suite.NoReportError as error:
            return replace(end, no_tests=str(error))
        if tests is None:
            return end
        if report["steps_left"]:
            tests.append(RanTest(UNSEEN_TESTS, "unrun"))
        return replace(end, tests=tuple(map(self._masked_test, tests)))

    def _masked_test(self, test: RanTest) -> RanTest:
        def text(raw: str) -> str:
            return raw and self._masked(raw.encode(errors="replace").decode())

        raised = tuple(map(text, test.tracebacks))
        return replace(test, id=text(test.id), tracebacks=raised, said=text(test.said))

    def _check_room(self) -> None:
        for folder in (self.scratch, self.folder):
            if shutil.disk_usage(folder).free < NEARLY_FULL:
                raise InfraError(
                    f"the disk that holds {folder} is full, so the failure is no proof"
                )

    def _text(self, name: str) -> str:
        try:
            return self._masked((self.scratch / name).read_bytes().decode(errors="replace"))
        except FileNotFoundError:
            return ""

    def _masked(self, text: str) -> str:
        return redact(text, self._secrets)

    @cached_property
    def _secrets(self) -> list[str]:
        order = self.order
        return secrets_of({**order.variables, **order.passed}, order.program.words, order.pass_env)
