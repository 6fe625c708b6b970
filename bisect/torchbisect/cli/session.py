"""A request's plans, what runs them, and the run's record, kept true however the command ends."""

import json
import os
import signal
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace

from torchbisect import config
from torchbisect.builds import IndexCatalog, target_of, wanted_device
from torchbisect.builds.from_source import SourceBuilds
from torchbisect.cli import (
    INFRASTRUCTURE,
    INTERRUPTED,
    USAGE,
    listing,
    logs,
    options,
    output,
    status,
)
from torchbisect.cli.output import StderrProgress
from torchbisect.config.sides import side_plans
from torchbisect.git.opening import Repositories
from torchbisect.investigate.context import Context
from torchbisect.investigate.reduction import scope
from torchbisect.model.errors import InfraError, OutOfBudgetError, UsageError
from torchbisect.model.options import SearchOptions, Settings, Target
from torchbisect.model.plans import Plan, Repro
from torchbisect.model.records import Finding, LeftOut, Result, Run
from torchbisect.model.sides import parse_sides
from torchbisect.model.words import count
from torchbisect.probes import shell_variables
from torchbisect.probes.prober import PoolProber
from torchbisect.reports import repeat, sides
from torchbisect.request import DivergeRequest, Request, StartRequest
from torchbisect.store import Store
from torchbisect_workers import temporary
from torchbisect_workers.machine import require_linux
from torchbisect_workers.redact import is_secret, placeholder, remember, secrets_of

# What `resume` restores. The others say where the store and cache are now.
KEPT_VARIABLES = tuple(
    f"TORCHBISECT_{name}" for name in ("INDEX", "NIGHTLY_INDEX", "TORCH_REPO", "RAY_ADDRESS")
)


def plans_for(request: Request, loaded: config.Config) -> list[Plan]:
    """The jobs that a request asks for. Its paths are read from the current folder."""
    selection = options.selection(request)
    default = options.target(replace(request, python=None))
    if selection.python is None:  # that of a wheel or an interpreter serves the other builds too
        pythons = (target_of(spec, default).python for spec in request.builds)
        others = (python for python in pythons if python != default.python)
        selection = replace(selection, python=next(others, None))
    home = options.settings(request).home
    if isinstance(request, DivergeRequest):
        pair = parse_sides(request.good, request.bad, request.torch)
        return side_plans(lambda own: config.plan(loaded, own, home)[0], selection, pair)
    return config.plan(loaded, selection, home)


def device_builds(request: Request, loaded: config.Config) -> Sequence[str]:
    """The builds whose names may say which device is meant."""
    if isinstance(request, StartRequest):  # the variant that one end names serves the other
        return [end for end in request.builds if "+" in end] or request.builds
    return request.builds or loaded.torch


def hide_secrets(plans: Sequence[Plan]) -> list[str]:
    """Tell the redactor of the plans' secrets. Returns the names of `pass_env` that are set."""
    names = (name for plan in plans for name in plan.repro.pass_env)
    passed = {name: os.environ[name] for name in names if name in os.environ}
    for name, value in passed.items():
        for secret in secrets_of({name: value}, pass_env=passed):
            remember(secret, name)
    jobs = (job for plan in plans for job in plan.jobs)
    for name, value in dict.fromkeys(item for job in jobs for item in job.env.items()):
        if is_secret(name, value):
            remember(value, name)
    return list(passed)


def cpu_caveat(repro: Repro) -> list[str]:
    """The note that goes with every result of a copy that `--on-cpu` rewrote."""
    return [repro.origin.on_cpu] if repro.origin and repro.origin.on_cpu else []


def new_id() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"


class Wiring:
    """Puts together the store, the prober and the catalogs that one command works with."""

    def __init__(
        self,
        settings: Settings,
        options: SearchOptions,
        store: Store,
        id: str,
        builds: Sequence[str] = (),
    ) -> None:
        """`builds` are those that the user named."""
        self._settings, self._options, self._store, self._builds = settings, options, store, builds
        temporary.sweep(settings.cache)
        self.progress = StderrProgress()
        self._repositories = Repositories(settings, options, self.progress)
        of_repro = (self._catalog, self._repositories.project)
        self.prober = PoolProber(settings, store, id, *of_repro, self.progress, options.package)
        self._source_builds = SourceBuilds(settings.cache, options, self.prober, self.progress)
        self._catalogs: dict[Target, IndexCatalog] = {}
        self._lock = threading.Lock()

    def context(self, repro: Repro) -> Context:
        catalog, shared = self._catalog(repro), (self._repositories, self._source_builds)
        return Context(self._settings, self._options, self.prober, catalog, self.progress, *shared)

    def notes(self) -> list[str]:
        of_catalogs = (note for catalog in self._catalogs.values() for note in catalog.notes)
        return [*self.prober.cluster.notes, *of_catalogs]

    def used(self) -> list[Result]:
        """The probes that the command ran, or took from the store. One run may answer several."""
        used = self.prober.used
        return list({result.outcome.log or slot: result for slot, result in used.items()}.values())

    def close(self) -> None:
        self.progress.close()
        self.prober.close()

    def _catalog(self, repro: Repro) -> IndexCatalog:
        with self._lock:
            if repro.target not in self._catalogs:
                cluster, told = self.prober.cluster, len(self.prober.cluster.notes)
                device = wanted_device(self._settings, repro.target, self._builds)
                target = cluster.settled(replace(repro.target, device=device))
                for note in cluster.notes[told:]:  # now, while the user can still stop it
                    self.progress.say(note)
                self._catalogs[repro.target] = IndexCatalog(self._settings, target, self._store)
            return self._catalogs[repro.target]


class Session:
    """A request's plans and record. All is checked before anything is stored or started."""

    def __init__(self, request: Request, argv: Sequence[str], resumed: Run | None) -> None:
        search, settings = options.search_options(request), options.settings(request)
        require_linux()
        self._torch_is_held = search.package is not None
        self._request, self._home, self._is_resumed = request, settings.home, resumed is not None
        self.config = config.load(request.config)
        self.plans = plans_for(request, self.config)
        self._began = time.monotonic()
        self.store = Store(settings.home)
        if resumed:
            _take_up(self.store, resumed, self.plans)
        run = resumed or _new_run(request, argv, self.config.name)
        self._earlier_seconds = run.seconds
        builds = device_builds(request, self.config)
        self.wiring = Wiring(settings, search, self.store, run.id, builds)
        needed = {name: placeholder(name) for name in hide_secrets(self.plans)}  # by `resume`
        self.run = replace(
            run,
            state="running",
            exit_code=None,
            pid=os.getpid(),
            variables={**needed, **run.variables},
            left_out=tuple(LeftOut(p.repro.name, *each) for p in self.plans for each in p.left_out),
            notes=(),
        )

    def origin_notes(self) -> list[str]:
        """What was made of the files that do not run as they are."""
        origins = filter(None, (plan.repro.origin for plan in self.plans))
        return [note for origin in origins for note in origin.told]

    def completed(self, findings: Sequence[Finding]) -> tuple[Finding, ...]:
        """The findings with what only the request knows. One of an earlier run keeps its own."""
        run = replace(self.run, findings=tuple(findings))
        repros = {plan.repro.name: plan.repro for plan in self.plans}
        told = []
        for number, finding in enumerate(findings, 1):
            if not finding.repeat:
                steps = repeat.next_steps(finding, self._request, run, number)
                if self._can_be_reduced(finding):
                    steps.append(f"bisect reduce {sides.name_of(run, finding)}")
                finding = replace(
                    finding,
                    run=run.id,
                    torch_is_held=finding.torch_is_held or self._torch_is_held,
                    repeat=repeat.one_finding(finding, self._request),
                    next=tuple(steps),
                    notes=(*finding.notes, *cpu_caveat(repros[finding.repro])),
                )
            told.append(finding)
        return tuple(told)

    def _can_be_reduced(self, finding: Finding) -> bool:
        jobs = [job for plan in self.plans if plan.repro.name == finding.repro for job in plan.jobs]
        job = next((job for job in jobs if job.cell == finding.cell), None)
        return job is not None and not scope.objection(finding, job, next(iter(finding.tests), ""))

    def conduct(self, work: Callable[[], None]) -> int:
        """The exit code, after `work` has set the run's results and it is saved and printed."""
        for plan in self.plans:
            for line in listing.taken(plan):
                self.wiring.progress.say(line)
        with config.noting_leftovers(self._home, self.plans):
            return self._conduct(work, self._request.json)

    def _conduct(self, work: Callable[[], None], as_json: bool) -> int:
        with ExitStack() as stack:
            stack.enter_context(status.running(self._home, self.run.id))
            stack.callback(self.wiring.close)
            if name := os.environ.get("TORCHBISECT_RUN_NAME"):
                self.store.remember("run", name, self.run.id)
            self.store.save_run(self.run)
            try:
                work()
            except OutOfBudgetError:
                self.run = replace(self.run, state="out_of_budget", exit_code=1)
            except KeyboardInterrupt:
                self.run = replace(self.run, state="interrupted", exit_code=INTERRUPTED)
            except Exception as error:
                self._fail(error, as_json)
                raise
            self._save()
        if as_json or self.run.state != "interrupted":
            output.print_run(self.run, as_json)
        if self.run.state != "finished":
            why = "Interrupted" if self.run.state == "interrupted" else "--budget is spent"
            output.remark(f"{why}. Every outcome is kept: `bisect resume {self.run.id}` goes on.")
        return self.run.exit_code or 0

    def _fail(self, error: Exception, as_json: bool) -> None:
        is_usage = isinstance(error, UsageError)
        self.run = replace(
            self.run,
            state="failed",
            exit_code=USAGE if is_usage else INFRASTRUCTURE,
            notes=(*self.run.notes, str(error)),
        )
        with suppress(InfraError):  # the store itself may be the trouble
            if is_usage and not self._is_resumed and not self.store.count_outcomes(self.run.id):
                self.store.forget_run(self.run.id)  # a typing mistake is not "the latest run"
            else:
                self._save()
        if as_json and not is_usage:
            output.print_run(self.run, as_json)

    def _save(self) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):  # a second Ctrl-C must not cut this short
            signal.signal(number, signal.SIG_IGN)
        self.run = replace(
            self.run,
            seconds=round(self._earlier_seconds + time.monotonic() - self._began, 2),
            probes=self.store.count_outcomes(self.run.id),
            notes=tuple(dict.fromkeys([*self.run.notes, *self.wiring.notes(), *self._reuse()])),
        )
        used = [logs.used_probe(result) for result in self.wiring.used()]
        self.store.save_used_probes(self.run.id, used)
        self.store.save_run(self.run)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGTERM, signal.default_int_handler)

    def _reuse(self) -> list[str]:
        """A note on the outcomes of earlier commands that counted, if any did."""
        outcomes = (result.outcome for result in self.wiring.used())
        times = sorted(outcome.finished for outcome in outcomes if outcome.cached)
        if not times:
            return []
        ends = (time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(t)) for t in (times[0], times[-1]))
        return [f"reused {count(len(times), 'outcome')} from {' to '.join(dict.fromkeys(ends))}"]


def _new_run(request: Request, argv: Sequence[str], config_name: str) -> Run:
    kept = {name: os.environ[name] for name in KEPT_VARIABLES if name in os.environ}
    return Run(
        id=new_id(),
        command=request.name,
        argv=repeat.storable(argv),
        cwd=os.getcwd().encode(errors="replace").decode(),
        started=time.time(),
        config=config_name,
        variables={name: repeat.storable([value])[0] for name, value in kept.items()},
    )


def _take_up(store: Store, run: Run, plans: Sequence[Plan]) -> None:
    """Give a resumed run's probes what its earlier ones had. Raises UsageError if that is gone."""
    digests = {(result.repro, result.outcome.inputs) for result in store.outcomes_of(run.id)}
    for repro in (plan.repro for plan in plans):
        root, files = repro.inputs.root, repro.inputs.files
        if {digest for name, digest in digests if name == repro.name} - {repro.inputs.digest}:
            edited = [name for name in files if (root / name).stat().st_mtime > run.started]
            raise UsageError(
                f"{', '.join(edited[:3]) or f'the files of {repro.name}'} changed after run"
                f" {run.id} began, so its outcomes no longer hold. Undo that, or start a new run."
            )
    if noted := store.recall("variables", run.id):
        asked_for = [name for plan in plans for name in plan.repro.pass_env]
        shell_variables.restore(os.environ, json.loads(noted), asked_for)
