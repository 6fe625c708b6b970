"""One run's record, kept true however the command ends."""

import os
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace

from torchbisect.cli import INFRASTRUCTURE, INTERRUPTED, liveness, logs, output
from torchbisect.cli.flags import Invocation
from torchbisect.cli.wiring import Wiring
from torchbisect.model.errors import InfraError, OutOfBudgetError, UsageError
from torchbisect.model.options import SearchOptions, Settings
from torchbisect.model.plans import Plan
from torchbisect.model.records import Run
from torchbisect.model.words import count
from torchbisect.reports.repeat import storable
from torchbisect.store import Store
from torchbisect_workers.redact import is_secret, placeholder, remember, secrets_of

# What `resume` restores. The others say where the store and cache are now.
KEPT_VARIABLES = tuple(
    f"TORCHBISECT_{name}" for name in ("INDEX", "NIGHTLY_INDEX", "TORCH_REPO", "RAY_ADDRESS")
)


class Session:
    def __init__(
        self,
        call: Invocation,
        settings: Settings,
        options: SearchOptions,
        config: str,
        builds: Sequence[str],
    ) -> None:
        self._began = time.monotonic()
        self._home, self._is_resumed = settings.home, call.resumes is not None
        self.store = Store(settings.home)
        self.run = self.store.load_run(call.resumes) if call.resumes else _new_run(call, config)
        self.run = replace(self.run, state="running", exit_code=None, pid=os.getpid())
        self._earlier_seconds = self.run.seconds
        self.wiring = Wiring(settings, options, self.store, self.run.id, builds)

    def note_secrets(self, plans: Sequence[Plan]) -> None:
        """Hide the plans' secret variables, and note that `resume` needs those of `pass_env`."""
        names = (name for plan in plans for name in plan.repro.pass_env)
        passed = {name: os.environ[name] for name in names if name in os.environ}
        for name, value in passed.items():
            for secret in secrets_of({name: value}, pass_env=passed):
                remember(secret, name)
        jobs = (job for plan in plans for job in plan.jobs)
        for name, value in dict.fromkeys(item for job in jobs for item in job.env.items()):
            if is_secret(name, value):
                remember(value, name)
        needed = {name: placeholder(name) for name in passed}
        self.run = replace(self.run, variables={**needed, **self.run.variables})

    def conduct(self, work: Callable[[], None], as_json: bool) -> int:
        """The exit code, after `work` has set the run's results and it is saved and printed."""
        with ExitStack() as stack:
            stack.enter_context(liveness.running(self._home, self.run.id))
            stack.callback(self.wiring.close)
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
            exit_code=2 if is_usage else INFRASTRUCTURE,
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
        used = [logs.used_probe(result) for result in self.wiring.prober.used.values()]
        self.store.save_used_probes(self.run.id, used)
        self.store.save_run(self.run)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGTERM, signal.default_int_handler)

    def _reuse(self) -> list[str]:
        """A note on the outcomes of earlier commands that counted, if any did."""
        outcomes = (result.outcome for result in self.wiring.prober.used.values())
        times = sorted(outcome.finished for outcome in outcomes if outcome.cached)
        if not times:
            return []
        ends = (time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(t)) for t in (times[0], times[-1]))
        return [f"reused {count(len(times), 'outcome')} from {' to '.join(dict.fromkeys(ends))}"]


def _new_run(call: Invocation, config: str) -> Run:
    return Run(
        id=f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}",
        command="start" if call.argv[0] == "start" else "run",
        argv=storable(call.argv),
        cwd=os.getcwd().encode(errors="replace").decode(),
        started=time.time(),
        config=config,
        variables={n: storable([os.environ[n]])[0] for n in KEPT_VARIABLES if n in os.environ},
    )
