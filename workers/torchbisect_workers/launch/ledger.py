"""What the probes of one working folder have left there, kept between them.

watch/FOLDER/ID.log       a running probe's events; it is locked while the probe lives
watch/FOLDER/ledger.json  what ended probes left, and when each path was last disturbed
"""

import json
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from torchbisect_workers.inputs import CACHE_FOLDER
from torchbisect_workers.inside.watching import stamp
from torchbisect_workers.launch.events import Event, changed_at, is_under, read_events
from torchbisect_workers.launch.leftovers import Others, disturbed_by, is_still_left, left_by
from torchbisect_workers.locking import is_locked, locked
from torchbisect_workers.types import Leftover

MOST_DISTURBED = 2000  # paths, of which the latest are kept


@dataclass(frozen=True)
class Ledger:
    folder: Path
    workdir: str

    def settle(
        self, log: Path, began: int, since: int | None, complaint: str | None = None
    ) -> Leftover | None:
        """Record what the probe of this log left, and return a leftover that it used."""
        if not (events := self._here(read_events(log))):
            return None
        with locked(self.folder / "lock"):
            left, disturbed = recorded = self._load()
            racing = {path: bool(gone) for path, (when, gone) in disturbed.items() if when >= began}
            for other in set(self.folder.glob("*.log")) - {log}:
                with suppress(FileNotFoundError):  # it has just ended
                    if is_locked(other):
                        racing |= disturbed_by(self._here(read_events(other)), began)
                    else:
                        left = left | self._left_by_killed(other)
            used = Others(left, racing, began, since).used_in(events, complaint)
            left = {path: was for path, was in left.items() if is_still_left(path, was)}
            now, own = time.time_ns(), disturbed_by(events, began)
            earlier = [pair for pair in disturbed.items() if pair[0] not in own]
            latest = [*earlier, *((path, [now, gone]) for path, gone in own.items())]
            if (new := (left | left_by(events), dict(latest[-MOST_DISTURBED:]))) != recorded:
                self._save(new)
        return used and replace(used, path=os.path.relpath(used.path, self.workdir))

    def _left_by_killed(self, log: Path) -> dict[str, str]:
        """What a probe that never reported had written, when its log was last touched."""
        last, theirs = log.stat().st_mtime_ns, left_by(self._here(read_events(log)))
        log.unlink()
        return {path: was for path, was in theirs.items() if changed_at(stamp(path)) <= last}

    def _here(self, events: Iterable[Event] | None) -> list[Event]:
        inside = (e for e in events or () if is_under(e.subject, self.workdir))
        return [e for e in inside if not CACHE_FOLDER.search(e.subject[len(self.workdir) :])]

    def _load(self) -> tuple[dict[str, str], dict[str, list[int]]]:
        try:
            left, disturbed = json.loads((self.folder / "ledger.json").read_bytes())
        except (FileNotFoundError, ValueError):
            return {}, {}
        return left, disturbed

    def _save(self, ledger: object) -> None:
        part = self.folder / "ledger.part"
        part.write_text(json.dumps(ledger))
        part.replace(self.folder / "ledger.json")
