"""What a probe leaves in its working folder, and whether it used what another left there."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import islice
from pathlib import Path

from torchbisect_workers.envs.files import walk
from torchbisect_workers.inside.watching import stamp
from torchbisect_workers.launch.events import Event, changed_at, is_under
from torchbisect_workers.types import Leftover

MOST_WALKED = 5000  # entries of one new folder
# In place of a stamp
DOWNLOAD = "download"
GATE = "gate"  # a folder that the probe asked about, and made only after other work


def left_by(events: Sequence[Event]) -> dict[str, str]:
    """The stamp of each path that the probe wrote, or that appeared where it had found nothing.

    Native code and other programs write unseen, as `torch.save` does.
    """
    paths: set[str] = set()
    for event in events:
        if event.is_write and stamp(event.subject) != event.detail:
            paths.add(event.subject)
        if (event.is_use or event.is_mkdir) and not event.detail:
            paths.add(event.subject)
        if event.kind == "list" and event.own:
            with suppress(OSError):
                new = set(os.listdir(event.subject)) - set(event.detail.split("/"))
                paths.update(f"{event.subject}/{name}" for name in new)
    for folder in list(filter(os.path.isdir, paths)):
        paths.update(path for path, _ in islice(walk(Path(folder)), MOST_WALKED))
    left = {path: seen for path in paths if (seen := stamp(path))}
    asked = {event.subject for event in events if event.kind == "test" and event.own}
    gates = {path for path in asked - _of(events, "ensure") if left.get(path) == "folder"}
    fetched = _of(events, "download") & left.keys()
    return left | dict.fromkeys(gates, GATE) | dict.fromkeys(fetched, DOWNLOAD)


def is_still_left(path: str, was: str) -> bool:
    now = stamp(path)
    return bool(now) and (was in (now, DOWNLOAD) or (was, now) == (GATE, "folder"))


def disturbed_by(events: Sequence[Event], since: int) -> dict[str, bool]:
    """The paths that a probe beside this one may trip over, each with whether it was removed."""
    left = left_by(events)
    fresh = {e.subject for e in events if e.kind == "read" and changed_at(e.detail) >= since}
    written = {*filter(lambda path: changed_at(left[path]), left), *_of(events, "write"), *fresh}
    fetched = _of(events, "download")
    removed = _of(events, "remove") - fetched
    return dict.fromkeys(written - fetched, False) | dict.fromkeys(removed, True)


@dataclass(frozen=True)
class Others:
    """What other probes have done in the folder."""

    left: dict[str, str]
    racing: dict[str, bool]  # what those that ran beside this one disturbed
    began: int  # when this one did
    since: int | None  # when the command's first did, unless installs write there too

    def used_in(self, events: Sequence[Event], complaint: str | None) -> Leftover | None:
        """The first path of theirs that a probe's result may rest on.

        `complaint` is the end of its output, if it failed.
        """
        fetched = {path for path, was in self.left.items() if was == DOWNLOAD}
        fetched |= _of(events, "download")
        events = [event for event in events if event.subject not in fetched]
        found = [*self._taken(events), *self._listed(events)]
        if complaint is not None:
            found += self._in_the_way(events, complaint)
        return min(found, key=lambda leftover: leftover.racing, default=None)

    def _taken(self, events: Sequence[Event]) -> Iterator[Leftover]:
        # A test is harmless if it only leads to cleaning up, or to a log's header.
        harmless = _of(events, "remove", "append")
        scanned = {event.subject for event in events if event.kind == "list" and not event.own}
        written: set[str] = set()
        extended: set[str] = set()  # another's, with this probe's lines added
        for event in events:
            path, when = event.subject, changed_at(event.detail)
            if event.kind == "append" and self.left.get(path) == event.detail:
                extended.add(path)
            if event.is_write:
                written.add(path)
            if event.kind == "test":
                in_passing = os.path.dirname(path) in scanned or stamp(path) != event.detail
                if path in written or path in harmless or (in_passing and not event.own):
                    continue
                if event.own and event.detail and self.left.get(path) == GATE:
                    yield Leftover(path, racing=False)
            if event.kind not in ("read", "test") or not when:
                continue
            recent = self.since is not None and self.since <= when < self.began
            if when >= self.began and path in self.racing:
                yield Leftover(path, racing=True)
            elif self.left.get(path) == event.detail or recent or path in extended:
                yield Leftover(path, racing=False)

    def _listed(self, events: Sequence[Event]) -> Iterator[Leftover]:
        """The files that its own code found by a pattern or in a listing, and then left be."""
        patterns = [event.subject for event in events if event.kind == "match" and event.own]
        own = {event.subject for event in events if event.is_write}
        lists = [e for e in events if e.kind == "list" and e.own]
        entries = {
            f"{event.subject}/{name}"
            for event in lists
            if not any(is_under(pattern, event.subject) for pattern in patterns)
            for name in event.detail.split("/")
        }
        for path, was in self.left.items() if lists else ():
            depth = path.count("/")
            matches = (fnmatchcase(path, p) and p.count("/") == depth for p in patterns)
            if (path in entries or any(matches)) and path not in own and changed_at(was) > 0:
                yield from [Leftover(path, changed_at(was) >= self.began)] * (was == stamp(path))

    def _in_the_way(self, events: Sequence[Event], complaint: str) -> Iterator[Leftover]:
        """What may be why it failed, though it took nothing from there."""
        removed = [path for path, is_gone in self.racing.items() if is_gone]
        for event in events:
            path, wanted = event.subject, event.is_use or event.kind == "remove"
            if (wanted and path in self.racing) or any(is_under(path, gone) for gone in removed):
                yield Leftover(path, racing=True)
            elif (event.is_mkdir or event.is_write) and event.detail and path in self.left:
                lines = (line for line in complaint.splitlines() if "File exists" in line)
                if any(os.path.basename(path) in line for line in lines):
                    yield Leftover(path, racing=False)


def _of(events: Sequence[Event], *kinds: str) -> set[str]:
    return {event.subject for event in events if event.kind in kinds}
