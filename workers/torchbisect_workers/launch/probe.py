"""One probe from its order to its end: variables, launch, and the logs that are kept."""

import glob
import json
import os
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from torchbisect_workers import variables as rules
from torchbisect_workers.blobs import Blobs
from torchbisect_workers.envs import Environment
from torchbisect_workers.errors import InfraError
from torchbisect_workers.inside import pytest_hook, recorders, watching
from torchbisect_workers.launch import calls, cold, junit_files, logs, recordings, suite, warm
from torchbisect_workers.launch.channel import Channel, Message
from torchbisect_workers.launch.watch import Watch
from torchbisect_workers.machine import memory_limit
from torchbisect_workers.orders import Host, NodeShare, ProbeOrder, WarmPlan
from torchbisect_workers.redact import redact, secrets_of
from torchbisect_workers.types import OUT_MARK, UNSEEN_TESTS, ProbeEnd, RankEnd, RanTest, digest_of

PORT_TRIES = 3
IMPORT_SECONDS = 600
KEPT_TEXT = 200_000  # of one traceback
NEARLY_FULL = 4 << 20
CRASHED = "a rank crashed, and a fork can be the cause of that"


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
    def _tests(self) -> Path:
        return self.scratch / "tests"

    @cached_property
    def watch(self) -> Watch:
        return Watch(self.order, self.host, self.env, self.root, self.folder, self.scratch.name)

    def base_variables(self) -> dict[str, str]:
        env, shell = self.env, self.host.variables
        return {
            **({} if self.span else rules.loopback_variables()),
            **rules.base_variables(shell, env.bin.parent, env.bin, env.scratch),
            **rules.device_variables(self.order.needs.device, self.accelerators),
            **self.order.passed,
        }

    def warm_up(self) -> None:
        """Start the warm process's imports, ahead of a probe that is yet to be scheduled."""
        if self.order.warm:
            with suppress(OSError):
                variables = self.base_variables()
                warm.connect(self.order, self.order.warm, self.env, variables, self.work).close()

    def run(self) -> ProbeEnd:
        try:
            why_cold = ""
            if self.order.warm and not self.span:
                end = self._try_warm(self.order.warm)
                if isinstance(end, ProbeEnd):
                    return end
                if self.order.swap:
                    raise NeedsOverlayError(end)
                why_cold = end
            with self.watch.running():
                end = self._run_cold()
            if why_cold:
                (self.folder / "cold.txt").write_text(f"Launched cold: {self._masked(why_cold)}\n")
            return end
        finally:
            shutil.rmtree(self.scratch, ignore_errors=True)

    def _try_warm(self, plan: WarmPlan) -> ProbeEnd | str:
        """How the probe ended when launched warm, or else the reason to launch it cold."""
        end: ProbeEnd | str = ""
        for each in dict.fromkeys([plan, replace(plan, imports=())]):
            with self.watch.running():
                end = self._run_warm(each)
            if isinstance(end, ProbeEnd) or end == CRASHED:
                break
        return end

    def _run_warm(self, plan: WarmPlan) -> ProbeEnd | str:
        message = {**self._fresh_message(), "unimported": plan.unimported, **self._swap()}
        message |= calls.forked(self.order, plan, message, self.env.bin, self.folder / "out")
        # A script that gave up midway once would pay for its own imports twice in every cell.
        same = (ascii(message["call"]["target"]), plan.imports, self.order.tests, self.env.key)
        gave_up = self.work / f"cold-{digest_of(*same)[:16]}"
        if gave_up.exists():
            return gave_up.read_text()
        try:
            variables = self.base_variables()
            with warm.connect(self.order, plan, self.env, variables, self.work) as connection:
                line = Channel(connection)
                line.send(message)
                report = line.receive(min(IMPORT_SECONDS, max(self.order.timeout, 120)))
                if report == {}:
                    report = line.receive(self.order.timeout + cold.CLEAN_UP_SECONDS)
        except OSError as error:
            return f"the warm process cannot be reached: {error}"
        if report is None:
            return "the warm process died"
        if report["ending"] in ("refused", "broken"):
            if "reason" in report:
                return str(report["reason"])
            gave_up.write_text(self._text("refused"))
            return self._text("refused")
        if report["ending"] == "unswappable":
            return "its edits failed in memory"
        codes = [report["step_code"] or 0, *dict(report["codes"]).values()]
        if min(codes) < 0 and report["ending"] == "exited":
            return CRASHED
        for log in self.scratch.glob("*.log"):
            logs.rewrite(log, warm.without_leak_reports)
        return replace(self._end(message, report), launcher="warm")

    def _swap(self) -> Message:
        blobs, plan = Blobs(self.host.cache), json.loads(self.order.swap or "[]")
        files = [{**file, "blob": str(blobs.path(file["blob"]))} for file in plan]
        return {"swap": files, "site": str(self.env.site_packages)}

    def _run_cold(self) -> ProbeEnd:
        for _ in range(PORT_TRIES):
            message = self._fresh_message()
            if self.order.script:
                message["steps"] = [cold.script_words(self.env.python, message, self.span)]
            report = cold.launch(message, self.stop)
            if report is None:
                raise InfraError("the process that watched the probe was killed")
            if report["ending"] == "broken":
                raise InfraError(f"cannot launch the probe: {report['reason']}")
            if not (self.order.script and not report["started"] and self._lost_port(message)):
                return self._end(message, report)
        raise InfraError("other programs keep taking torchrun's port")

    def _lost_port(self, message: Message) -> bool:
        return "address already in use" in self._text(f"{message['log']}.log").lower()

    def _fresh_message(self) -> Message:
        order, out = self.order, self.folder / "out"
        for folder in (self.scratch, out):
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
        commands = [[word.replace(OUT_MARK, str(out)) for word in c] for c in order.commands]
        each = order.needs.ranks // (self.span.nodes if self.span else 1)
        first = each * self.span.position if self.span else 0
        workdir = os.path.normpath(self.root / order.workdir)
        variables = {
            **self.base_variables(),
            **rules.cache_variables(self.scratch),
            **{name: text.replace(OUT_MARK, str(out)) for name, text in order.variables.items()},
            "BISECT_DEVICE": order.needs.device,
            "BISECT_OUT": str(out),
            "PWD": workdir,
        }
        hooks = {watching.VARIABLE: self.watch.settings(variables)}
        if order.record:
            site = self.env.site_packages
            hooks[recorders.VARIABLE] = recordings.settings(order.record, self.scratch, site)
        if not order.script:
            chosen = (order.tests, order.tests_done)
            hooks[pytest_hook.VARIABLE] = suite.settings(self._tests, *chosen, workdir)
            variables.update(hooks)
        for name, settings in hooks.items():  # a rank starts them itself, and its launcher none
            (self.scratch / name).write_bytes(os.fsencode(settings))
        if order.call and order.call.is_pytest and not self.watch.is_hooked:
            commands = [calls.with_plugin(order.call, commands[0], variables, self._tests)]
        junit = order.junit and order.junit.replace(OUT_MARK, glob.escape(str(out)))
        return {
            "scratch": str(self.scratch),
            "workdir": workdir,
            "events": str(self.watch.log),
            "script": order.script and str(self.root / order.script),
            "args": commands[0] if order.script and commands else [],
            "steps": [] if order.script else commands,
            "log": f"launcher{first or ''}" if order.script else "command",
            "ranks": list(range(first, first + each)) if order.script else [],
            "torchrun": order.torchrun,
            "spans": self.span is not None,
            "timeout": order.timeout,
            "memory": memory_limit(self.host.variables),
            "variables": variables,
            "junit": junit and (workdir, junit, junit_files.stamps(workdir, junit)),
        }

    def _end(self, message: Message, report: Message) -> ProbeEnd:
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
        if self.order.record:
            recordings.keep(self.scratch, self.folder, self.span.position if self.span else 0)
        end = ProbeEnd(report["ending"], tuple(ranks), report["seconds"], report["peak_kib"] / 1024)
        end = replace(
            self._with_tests(end, message, report),
            cpu_seconds=report["cpu_ms"] / 1000,
            beside_tests=self._masked(beside.decode(errors="replace"))[-KEPT_TEXT:],
            test_statuses=statuses,
        )
        failed = [rank for rank in ranks if rank.code != 0]
        complaint = "\n".join(self._text(rank.log)[-20_000:] for rank in failed) if failed else None
        return self.watch.finished(end, complaint)

    def _started_ranks(self, message: Message, report: Message) -> list[RankEnd]:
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
            log = f"rank{number}" if self.order.script else message["log"]
            ranks.append(RankEnd(number, code, f"{log}.log", exception, stack))
        return ranks

    def _with_tests(self, end: ProbeEnd, message: Message, report: Message) -> ProbeEnd:
        tests = suite.read(self._tests, report["stopped"])
        try:
            if tests is None and message["junit"]:
                tests = junit_files.read(*message["junit"])
        except junit_files.NoReportError as error:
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
        return secrets_of({**order.variables, **order.passed}, order.commands, order.pass_env)
