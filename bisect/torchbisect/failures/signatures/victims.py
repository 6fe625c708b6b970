"""Failures that only follow from another process's."""

import re

from torchbisect.model.records import Signature

_LOST_PEER = re.compile(
    r"Connection (?:closed|reset) by (?:remote )?peer|Connection was likely closed|Broken pipe"
    r"|remote process exited or there was a network error|ncclRemoteError|Socket closed"
    r"|NCCL communicator was aborted|failed to recv, got 0 bytes|Gloo connectFullMesh failed"
    r"|gloo/transport/.{0,200}(?:Connection refused|Read error|writev|Socket unexpectedly closed)"
    r"|Process \d+ got signal: (?:2|15)\b|Application timeout caused pair closure",
    re.IGNORECASE,
)
_WAITED = re.compile(
    r"Timed out waiting \d+ ?ms for (?:recv|send)|Watchdog caught collective operation timeout"
    r"|failed to pass monitoredBarrier|Timed out after \d+ seconds waiting for clients"
    r"|wait timeout after \d+ ?ms|Socket Timeout|client socket has timed out"
    r"|Timed out initializing process group",
    re.IGNORECASE,
)
_STOPPED = frozenset({"SIGTERM", "SIGINT", "SIGPIPE", "KeyboardInterrupt", "BrokenBarrierError"})


def victim_of(type_: str, message: str) -> str | None:
    """What happened to a victim, whichever way it was worded. None for a failure of its own."""
    if type_ in _STOPPED:
        return "stopped"
    if type_ == "AssertionError":
        return None
    opening = message.lstrip()[:600]
    if _WAITED.search(opening):
        return "waited for a peer"
    return "lost a peer" if _LOST_PEER.search(opening) else None


def is_victim(signature: Signature) -> bool:
    return victim_of(signature.type, signature.message) is not None
