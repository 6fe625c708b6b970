"""`bisect resume`: the same command again, which replays its stored outcomes and goes on."""

from collections.abc import Callable
from dataclasses import replace

from torchbisect.cli import INFRASTRUCTURE, options, output
from torchbisect.cli.diverge import diverge
from torchbisect.cli.reduce import reduce
from torchbisect.cli.run import run as run_matrix
from torchbisect.cli.start import start
from torchbisect.cli.stored_probe import go_back_to
from torchbisect.request import DivergeRequest, ReduceRequest, Request, RunRequest, StartRequest
from torchbisect.store import Store

# The commands that can be resumed, by their requests.
_COMMANDS: dict[type[Request], Callable[..., int]] = {
    StartRequest: start,
    RunRequest: run_matrix,
    DivergeRequest: diverge,
    ReduceRequest: reduce,
}


def resume(
    id: str | None, budget: str | None, jobs: int | None, ray_address: str | None, as_json: bool
) -> int:
    run = Store(options.settings().home).load_run(id)
    if run.state == "finished" and run.exit_code != INFRASTRUCTURE:
        output.remark(f"Run {run.id} had finished.")
        output.print_run(run, as_json)
        return run.exit_code or 0
    request = go_back_to(run)
    request = replace(
        request,
        budget=request.budget if budget is None else budget,
        jobs=jobs or request.jobs,
        ray_address=request.ray_address if ray_address is None else ray_address,
        json=as_json,
    )
    return _COMMANDS[type(request)](request, run.argv, run)
