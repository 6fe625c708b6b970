"""Crashes and hangs, from the stacks that faulthandler prints."""

import re
import signal
from collections.abc import Sequence
from dataclasses import replace

from torchbisect.failures.signatures.compare import distinct
from torchbisect.failures.signatures.frames import FRAME, frame_at, is_users, location, telling
from torchbisect.failures.signatures.identity import identified, phase
from torchbisect.model.records import Frame, Signature
from torchbisect_workers.types import RankEnd

FATAL = "Fatal Python error: "
SIGNAL_NAMES = {
    "Segmentation fault": "SIGSEGV",
    "Aborted": "SIGABRT",
    "Bus error": "SIGBUS",
    "Illegal instruction": "SIGILL",
    "Floating point exception": "SIGFPE",
    "Floating-point exception": "SIGFPE",
}
_TELLING_WORDS = 4
_THREAD = re.compile(r"\s*(Current thread|Thread|Stack) .*most recent call first")
# Processes that only start, serve or wait for those that do the work.
_BYSTANDER = re.compile(
    r"torch/distributed/(?:launcher/api|elastic/agent/)|torch/_inductor/compile_worker/"
    r"|torch/utils/data/_utils/worker|deepspeed/launcher/|accelerate/commands/"
    r"|stdlib/multiprocessing/(?:resource_tracker|forkserver|managers)\.py"
)
_WAITING_FOR_CHILD = re.compile(r"stdlib/(?:subprocess|multiprocessing/|selectors)")


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"SIG{number}"


def in_dump(line: str) -> bool:
    bare = line.strip()
    return bare in ("", "...", "<no Python frame>", "Garbage-collecting") or bool(
        FRAME.match(line) or _THREAD.match(line) or bare.startswith("Python runtime state")
    )


def threads(dump: str) -> list[tuple[bool, tuple[Frame, ...]]]:
    """Each thread in a dump: whether it took the signal, and its frames, innermost last.

    The main thread comes last.
    """
    found: list[tuple[bool, list[Frame]]] = []
    for line in dump.split("\n"):
        if heading := _THREAD.match(line):
            found.append((heading[1] != "Thread", []))
        elif (at := FRAME.match(line)) and found and (frame := frame_at(at[1], at[3] or "", at[2])):
            found[-1][1].append(frame)
    return [(current, tuple(reversed(frames))) for current, frames in found]


def crash(name: str, dump: str = "", last_words: str = "") -> Signature:
    stacks = threads(dump)
    frames = next((stack for current, stack in stacks if current and stack), ())
    # A native thread has no stack of its own. Where the main one happened to be is a clue only
    # when the last words say too little.
    if not frames and stacks and len(last_words.split()) < _TELLING_WORDS:
        frames = stacks[-1][1]
    described = next((text for text, known in SIGNAL_NAMES.items() if known == name), "")
    if name == "SIGKILL":
        described = "Killed from outside, often by the kernel for lack of memory"
    message = last_words or described or f"Ended by {name}"
    return identified(Signature("", "signal", name, message, (), frames, dump.strip()))


def hangs(ends: Sequence[RankEnd], seconds: float) -> list[Signature]:
    """A timeout's signatures, from where the stuck processes were.

    Those that only wait for a stuck one are its victims, and are left out.
    """
    stacks = [(end, found[-1][1]) for end in ends if (found := threads(end.stack))]
    report = "\n\n".join(
        f"{'A process' if end.rank is None else f'Rank {end.rank}'}:\n{end.stack.strip()}"
        for end, _ in stacks
    )
    if not stacks:
        stacks = [(end, ()) for end in ends if end.code is None] or [(RankEnd(None, None, ""), ())]
    nearest = min(_distance(frames) for _, frames in stacks)
    found_at = [
        replace(_hang(frames, seconds, report), ranks=() if end.rank is None else (end.rank,))
        for end, frames in stacks
        if _distance(frames) == nearest
    ]
    return distinct(found_at)


def _distance(frames: tuple[Frame, ...]) -> int:
    """How far a process is from being the cause."""
    stack = telling(frames)
    if not stack or any(_BYSTANDER.match(frame.file) for frame in frames[-12:]):
        return 3
    if location(stack[-1]) == ("torch/multiprocessing/spawn.py", "join"):
        return 3
    if _WAITING_FOR_CHILD.match(frames[-1].file):
        return 2
    return 1 if phase(frames) == "waiting for other ranks" else 0


def _hang(frames: tuple[Frame, ...], seconds: float, report: str) -> Signature:
    message = f"no exit within {seconds:.0f} s"
    if frames:
        frame = next((frame for frame in reversed(frames) if is_users(frame)), frames[-1])
        message += f": {phase(frames)} in {frame.function} ({frame.file}:{frame.line})"
    return identified(Signature("", "timeout", "Timeout", message, (), frames, report))
