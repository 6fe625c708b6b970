"""What launchers say about the processes that they started."""

import re
import signal

from torchbisect.model.records import Signature

SUMMARY_RANK = re.compile(r"\s*rank\s*: (\d{1,6}) \(local_rank")
_SUMMARY_CODE = re.compile(r"\s*exitcode\s*: (-?\d{1,3}) ")
_EXITS = [
    re.compile(pattern)
    for pattern in (
        r"failed \(exitcode: (?P<code>-?\d{1,3})\) local_rank: (?P<rank>\d{1,6})",  # torchrun
        r"process (?P<rank>\d{1,6}) terminated with exit code (?P<code>\d{1,3})",  # mp.spawn
        r"process (?P<rank>\d{1,6}) terminated with signal (?P<signal>SIG[A-Z]+)",
        r"exits with return code = (?P<code>-?\d{1,3})",  # DeepSpeed
        r"died with <Signals\.(?P<signal>SIG[A-Z]+)",  # subprocess
        r"returned non-zero exit status (?P<code>\d{1,3})",
    )
]
_MESSENGERS = ("ChildFailedError", "ProcessExitedException", "CalledProcessError")


def exit_in(text: str, summary_rank: int | None) -> tuple[int | None, int] | None:
    """The rank and exit code that a line reports."""
    if found := _SUMMARY_CODE.match(text):
        return summary_rank, int(found[1])
    for pattern in _EXITS:
        if found := pattern.search(text):
            parts = found.groupdict()
            rank = int(parts["rank"]) if "rank" in parts else None
            if "code" in parts:
                return rank, int(parts["code"])
            if number := getattr(signal, parts["signal"], None):
                return rank, -int(number)
    return None


def is_messenger(signature: Signature) -> bool:
    """Whether it is an exception that says only that another process failed."""
    return signature.type in _MESSENGERS
