"""The step itself: between which builds, for how long, and what it leaves of the bracket."""

import gc
from contextlib import ExitStack
from dataclasses import replace

from torchbisect.investigate.bracket import Bracket, History
from torchbisect.investigate.levels import undoing
from torchbisect.investigate.levels.line import study, time_limit
from torchbisect.investigate.levels.line.answer import Answer
from torchbisect.investigate.levels.line.line_search import LineSearch
from torchbisect.investigate.levels.narrowing import CUTTING_SHORT, Narrowing, stop_for
from torchbisect.investigate.trials import OutOfTurnError, Trials
from torchbisect.lines.differences import Pair
from torchbisect.model.builds import Build
from torchbisect.model.records import Stop


def between_ends(bracket: Bracket, trials: Trials) -> Answer | Stop:
    """The lines, or the suspects. A `Stop` says why they could not be looked for."""
    narrowing = Narrowing(bracket, trials)
    before, after = map(narrowing.mended, bracket.ends.values())
    if before.interpreter and after.interpreter:
        return Stop("no_evidence", "an interpreter is used as it is, so neither can be edited")
    return _search(narrowing, (before, after))


def of_commit(bracket: Bracket, trials: Trials) -> Answer | Stop:
    """The same, between the newer end and that end without the culprit."""
    assert bracket.culprit and isinstance(bracket.history, History)
    (repository, route), narrowing = bracket.history, Narrowing(bracket, trials)
    commits = [step for step in route.steps if step.sha == bracket.culprit.commit and step.python]
    after, cache = narrowing.mended(bracket.after.build), trials.context.settings.cache
    if not commits or after.interpreter:
        return Stop("no_evidence", "the commit has no Python that can be undone")
    without = undoing.python_undone(cache, repository, after, route.end, commits)
    without = replace(without, label=f"{after.name} without {commits[0].sha[:12]}")
    if narrowing.side(without) != "before":
        return Stop("no_evidence", f"its Python alone does not explain {after.name}")
    return _search(Narrowing(replace(bracket, later=()), trials), (without, after))


def _search(narrowing: Narrowing, ends: Pair[Build]) -> Answer | Stop:
    trials, search = narrowing.trials, None
    try:
        with time_limit.limited(trials) as deadline, ExitStack() as stack:
            if isinstance(recorded := study.record_ends(narrowing, ends), Stop):
                return recorded
            jobs, runs = recorded
            # The collector would walk the syntax trees again and again, and double their cost.
            gc.disable()
            stack.callback(gc.enable)
            search = LineSearch(study.study(narrowing, ends, jobs, runs, stack), deadline)
            gc.freeze()
            gc.enable()
            stack.callback(gc.unfreeze)
            return search.run()
    except OutOfTurnError:
        return search.so_far(time_limit.OVER) if search else Answer(time_limit.OVER)
    except CUTTING_SHORT as error:
        stop = stop_for(error, trials)
        return search.so_far(stop) if search else Answer(stop)
