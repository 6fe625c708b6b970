"""Which of the failures in a log are the root ones."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from torchbisect.failures.logs import plain_blocks
from torchbisect.failures.signatures.compare import distinct
from torchbisect.failures.signatures.exits import (
    crash_signature,
    is_messenger,
    is_relay,
    raised_by_a_driver,
    signal_name,
)
from torchbisect.failures.signatures.identity import identified, is_victim
from torchbisect.failures.signatures.records import LOGGED
from torchbisect.failures.signatures.scan import scan
from torchbisect.failures.signatures.sightings import Sightings
from torchbisect.model.errors import UsageError
from torchbisect.model.records import Signature


def read_log(path: str | Path) -> list[Signature]:
    """The root failures of a saved or pasted log, by lowest rank."""
    try:
        with open(path, "rb") as file:
            found = pasted_roots(scan(plain_blocks(file)))
    except OSError as error:
        raise UsageError(f"cannot read the log {path}: {error.strerror or error}") from None
    if not found or found[0].type == LOGGED:  # no run ends with a record as its failure
        raise UsageError(
            f"found {'only a logged error' if found else 'no failure'} in {path}: "
            "give a log with the traceback, or name the failure with --expect REGEX"
        )
    return found


def roots(seen: Sightings) -> list[Signature]:
    """The failures that surely ended a process, without victims and launchers' reports."""
    tests = own(seen.of("test"))
    final = own(seen.final())
    final = [signature for signature in final if not raised_by_a_driver(signature)] or final
    if tests:  # what a test printed along the way is not why it failed
        final = [signature for signature in final if signature.ranks]
    found = tests + final
    explained = {rank for signature in found for rank in signature.ranks}
    for crash in own(_crashes(seen, alone=not found)):
        # A process that has raised often aborts on its way out.
        on_the_way_out = crash.type == "SIGABRT" and not crash.ranks and found
        is_told = crash.type == "SIGKILL" and any("killed due to" in s.message for s in found)
        if not (on_the_way_out or is_told or (crash.ranks and explained.issuperset(crash.ranks))):
            found.append(crash)
    return distinct(_without_cut_copies(found) or own(_summaries(seen)))


def pasted_roots(seen: Sightings) -> list[Signature]:
    """The root failures of a pasted log, from the strongest evidence that it has.

    A person who pastes a log knows that it failed, so weaker evidence than `roots` takes will do.
    """
    exits = [exit_signature(code, "", rank) for rank, code in seen.exits.items() if code > 0]
    sure, mentioned = roots(seen), own(seen.of("mention"))
    kills = [found for found in (*sure, *mentioned) if _is_bare_kill(found)]
    records = own(seen.of("record"))[:1]
    # When one rank exits by itself, its launcher kills the others. One that aborts logs why.
    killed_first = [] if any(found.ranks for found in exits) else kills
    killed_first = [found for found in killed_first if not (records and found.type == "SIGABRT")]
    candidates = (
        [found for found in sure if found not in kills],
        own(seen.of("logged")),
        [found for found in mentioned if found not in kills],
        own(seen.of("logged mention"))[:1],
        [found for found in killed_first if found.ranks] or killed_first,
        own(seen.of("prose"))[:1],
        victims(seen),
        relays(seen)[:1],
        seen.of("cut off"),
        records,
        own(seen.of("aside")),
        [found for found in exits if found.ranks] or exits,
        seen.of("uncaught", "test", "mention", "prose"),
        seen.of("logged mention", "record")[:1],
        _crashes(seen, alone=True),
        seen.of("stop"),
    )
    return _with_ranks(distinct(next(filter(None, candidates), [])), seen)


def _is_bare_kill(signature: Signature) -> bool:
    """Whether it is a report of a kill or an abort, with no stack, last words or reason."""
    is_kill = signature.type in ("SIGKILL", "SIGABRT") and not signature.frames
    return is_kill and signature.message == crash_signature(signature.type).message


def _with_ranks(found: list[Signature], seen: Sightings) -> list[Signature]:
    """Each with its likely ranks. A lone failure that names none is of the ranks that exited."""
    exited = {rank for rank, code in seen.exits.items() if rank is not None and code > 0}
    ranked = []
    for signature in found:
        is_theirs = len(found) == 1 and signature.kind == "exception"
        ranks = seen.likely_ranks(signature) or (exited if is_theirs else ())
        ranked.append(replace(signature, ranks=tuple(sorted(ranks))))
    return ranked


def own(signatures: Iterable[Signature]) -> list[Signature]:
    return [found for found in signatures if not is_victim(found) and not is_messenger(found)]


def victims(seen: Sightings) -> list[Signature]:
    return list(filter(is_victim, seen.of("uncaught", "test", "crash")))


def relays(seen: Sightings) -> list[Signature]:
    return list(filter(is_relay, seen.of("uncaught", "test")))


def exit_signature(code: int, last_line: str, rank: int | None) -> Signature:
    ranks = () if rank is None else (rank,)
    message = f"exit code {code}: {last_line}" if last_line else f"exit code {code}"
    return identified(Signature("", "exit", "Exit", message, ranks))


def _crashes(seen: Sightings, alone: bool) -> list[Signature]:
    """The crashes, each with its ranks.

    A dump has no rank and a launcher's report has no stack, so the two are put together.
    """
    killed: dict[str, list[int]] = {}
    for rank, code in seen.exits.items():
        if code < 0:
            killed.setdefault(signal_name(-code), []).extend([] if rank is None else [rank])
    dumped = seen.of("crash")
    found = [replace(c, ranks=c.ranks or tuple(sorted(killed.get(c.type, ())))) for c in dumped]
    for name, ranks in killed.items():
        # torchrun itself kills the ranks that outlast its SIGTERM.
        why = seen.memory_kill if name == "SIGKILL" else ""
        if all(crash.type != name for crash in dumped) and (alone or why or name != "SIGKILL"):
            crash = crash_signature(name)
            message = f"{crash.message}\n{why}".strip()
            found.append(replace(crash, message=message, ranks=tuple(sorted(ranks))))
    return found


def _summaries(seen: Sightings) -> list[Signature]:
    """pytest's summary lines. It cuts each to the terminal's width, so the longest copy counts."""
    copies = seen.of("test summary", "mention", "logged mention", "prose")

    def whole(short: Signature) -> Signature:
        if not short.message.endswith("..."):
            return short
        start = short.message.removesuffix("...")
        longer = [c.message for c in copies if c.type == short.type and c.message.startswith(start)]
        longest = max(longer, key=len)
        agree = all(longest.startswith(each.removesuffix("...")) for each in longer)
        return identified(replace(short, message=longest)) if agree else short

    return list(map(whole, seen.of("test summary")))


def _without_cut_copies(signatures: list[Signature]) -> list[Signature]:
    """The signatures, with each message that was cut short replaced by its whole copy.

    Where a log was cut, the last rank's message may be only the start of the others'.
    """

    def is_cut(short: Signature, full: Signature) -> bool:
        start, whole = f"{short.type}: {short.message}", f"{full.type}: {full.message}"
        same_stack = short.frames and short.frames[-3:] == full.frames[-3:]
        return bool(same_stack) and start != whole and whole.startswith(start.rstrip(": "))

    merged = []
    for signature in signatures:
        full = next((other for other in signatures if is_cut(signature, other)), signature)
        merged.append(replace(full, ranks=signature.ranks))
    return merged
