"""How processes ended, from the lines of a log that are outside any traceback."""

import re
import signal

from torchbisect.failures.logtext import LogLine
from torchbisect.failures.signatures import dumps, kills, launchers
from torchbisect.failures.signatures.identity import identified
from torchbisect.failures.signatures.sightings import Sightings
from torchbisect.model.records import Signature
from torchbisect_workers.redact import redact

TRIGGERS = (
    *("what():", "Watchdog caught", "exitcode", "(local_rank", "return code = "),
    *kills.TRIGGERS,
)
_LAST_WORDS = re.compile(r"what\(\): +(.+)|((?:\[[^\]]{0,100}Rank \d+\] )?Watchdog caught coll.*)")
_MOST_PROCESSES = 4096


class Endings:
    def __init__(self, sightings: Sightings) -> None:
        self.summary_rank: int | None = None  # of the entry of torchrun's summary being read
        self._sightings = sightings
        self._last_words: dict[int | None, str] = {}
        self._tasks: dict[int | None, int] = {}
        self._signalled: dict[tuple[str, int | None], None] = {}  # as shells report them

    def note(self, line: LogLine) -> bool:
        """Take in a line. False if it tells of no process's end."""
        text, seen = line.text, self._sightings
        for_memory = kills.is_for_memory(text)
        if for_memory and not seen.memory_kill:
            seen.memory_kill = redact(text.strip()[:300])
        if found := _LAST_WORDS.search(text):
            said = (found[1] or found[2])[:2000]
            rank = launchers.rank_in(said) if line.rank is None else line.rank
            if len(self._last_words) < 128:
                self._last_words[rank] = said if found[1] else said[said.index("Watchdog") :]
        elif tasks := kills.ended_tasks(text):
            self._tasks.update(tasks if len(self._tasks) < _MOST_PROCESSES else {})
        elif name := kills.shells_signal(text):
            if len(self._signalled) < _MOST_PROCESSES:
                self._signalled[name, line.rank] = None
        elif kills.is_for_time(text):
            message = "Slurm cancelled the job at its time limit"
            seen.add([identified(Signature("", "timeout", "Timeout", message))], None, "mention")
        else:
            return self.note_exit(line) or for_memory
        return True

    def note_exit(self, line: LogLine) -> bool:
        if found := launchers.SUMMARY_RANK.match(line.text):
            self.summary_rank = int(found[1])
        elif reported := launchers.exit_in(line.text, self.summary_rank):
            self._sightings.add_exit(*reported)
        return bool(found or reported)

    def take_last_words(self, rank: int | None) -> str:
        """What a process said before it aborted. A dump with no rank follows the latest."""
        if rank is None and None not in self._last_words:
            rank = next(reversed(self._last_words), None)
        return self._last_words.pop(rank, "")

    def finish(self) -> None:
        seen = self._sightings
        for rank, text in self._last_words.items():
            seen.add([dumps.crash("SIGABRT", last_words=text)], rank, "crash")
        # Around torchrun, a task is a whole node and no rank.
        if not seen.exits:
            for task, code in self._tasks.items():
                seen.add_exit(task, code)
        if seen.memory_kill and -signal.SIGKILL not in seen.exits.values():
            seen.exits[None] = -signal.SIGKILL
        explained = {crash.type for crash in seen.of("crash")}
        for name, rank in self._signalled:
            if name not in explained:
                seen.add([dumps.crash(name)], rank, "mention")
