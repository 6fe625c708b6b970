"""What the compiler did in one run, and whether another run got its result by doing less.

The workers' `inside/compiler/protocol.py` has the events.
"""

import ast
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from torchbisect.model.records import CompilerStep, Frame, Location, Signature
from torchbisect_workers.inside.compiler.protocol import Value

MOST_FRAMES = 3  # of the job's lines; a step that works on more has no line of its own

Shortcut = Literal["compiles less", "drops a check"]


class Setting(NamedTuple):
    """One that a run read, with another value for it."""

    name: str
    value: Value
    is_default: bool = False  # whether `value` is torch's default, which the job had changed


class Program(NamedTuple):
    file: str
    kernels: int
    checks: int  # of sizes, strides, indices and other values, as it runs


@dataclass
class Activity:
    """Of all a run's processes, in the order of each."""

    backends: set[str] = field(default_factory=set)  # by their last stages
    compiled: dict[str, set[str]] = field(default_factory=dict)  # by frame: whole, or broken
    raised: dict[str, set[str]] = field(default_factory=dict)  # by frame: the exceptions' types
    programs: dict[str, Program] = field(default_factory=dict)  # by number in their process
    places: dict[str, Location | None] = field(default_factory=dict)  # of every step, by name
    parents: set[str] = field(default_factory=set)  # the passes within which other steps ran
    lines: dict[str, dict[tuple[str, int], Frame]] = field(default_factory=dict)  # by step
    settings: dict[tuple[str, str], Setting] = field(default_factory=dict)
    readers: dict[str, set[str]] = field(default_factory=dict)  # by setting: files
    assigned: dict[str, str] = field(default_factory=dict)  # by setting: the job's line

    def step(self, name: str) -> CompilerStep:
        frames = tuple(self.lines.get(name, {}).values())
        return CompilerStep(name, self.places[name], frames if len(frames) <= MOST_FRAMES else ())


def activity_of(events: Iterable[Sequence[str]]) -> Activity:
    found = Activity()
    for event in events:
        match event:
            case ["backend", stage]:
                found.backends.add(stage)
            case ["frame", name, how]:
                found.compiled.setdefault(name, set()).add(how)
            case ["raised", name, error]:
                found.raised.setdefault(name, set()).add(error)
            case ["program", number, file, kernels, checks]:
                found.programs.setdefault(number, Program(file, int(kernels), int(checks)))
            case ["step", name, parent, file, line, function]:
                found.places.setdefault(name, Location(file, function, int(line)) if file else None)
                found.parents.add(parent)
            case ["line", name, file, line, function, code]:
                frame = Frame(file, function, code, int(line))
                found.lines.setdefault(name, {})[file, frame.line] = frame
            case ["setting", name, value, is_default, reader]:
                if (setting := _setting(name, value, is_default == "1")) is not None:
                    found.settings.setdefault((name, value), setting)
                    found.readers.setdefault(name, set()).add(reader)
            case ["assigned", name, file, line]:
                found.assigned[name] = f"{file}:{line}"
    return found


def _setting(name: str, text: str, is_default: bool) -> Setting | None:
    """None unless it can be written as a line that does nothing else."""
    try:
        value = ast.literal_eval(text)
    except (ValueError, SyntaxError):  # such as `inf`
        return None
    is_name = name.startswith("torch.") and all(part.isidentifier() for part in name.split("."))
    return Setting(name, value, is_default) if is_name else None


# How a run that passes may have got round the failing run's work. That one may have ended early,
# so only what it reached is compared.


def falls_back(run: Activity, failing: Activity, failure: Sequence[Signature]) -> bool:
    """Whether it runs eagerly any code that the failing run compiled, or died in compiling."""
    fatal = _fatal_frames(failing, failure)
    for frame in failing.compiled.keys() | fatal:
        was_given_up = frame in failing.raised and frame not in fatal
        if frame not in run.compiled or (frame in run.raised and not was_given_up):
            return True
        if "broken" in run.compiled[frame] - failing.compiled.get(frame, set()):
            return True
    return False


def shortcut(
    run: Activity, failing: Activity, failure: Sequence[Signature], *, is_own_check: bool
) -> Shortcut | None:
    """`is_own_check` says that the failure looks like an assertion of the job's."""
    if falls_back(run, failing, failure) or (_has_kernels(failing) and not _has_kernels(run)):
        return "compiles less"
    raisers = {each.frames[-1].file for each in failure if each.frames}
    may_be_any = not is_own_check and not _fatal_frames(failing, failure)  # as on a device
    for number, old in failing.programs.items():
        has_fewer = number in run.programs and run.programs[number].checks < old.checks
        if has_fewer and (may_be_any or old.file in raisers):
            return "drops a check"
    return None


def _fatal_frames(run: Activity, failure: Sequence[Signature]) -> set[str]:
    """Dynamo also gives frames up without failing."""
    types = " ".join(text for each in failure for text in (each.type, *each.wrappers))
    return {frame for frame, errors in run.raised.items() if any(e in types for e in errors)}


def _has_kernels(run: Activity) -> bool:
    return any(program.kernels for program in run.programs.values())
