"""Makes what a run printed its verdict, so that the search for failures can follow that."""

import re
from dataclasses import dataclass, replace
from functools import lru_cache

from torchbisect.failures import output
from torchbisect.failures.printed import lines
from torchbisect.failures.printed.differences import Difference, lines_in
from torchbisect.failures.signatures.identity import digest
from torchbisect.model.records import Outcome, Signature

TYPE = "Printed"
SOUGHT = Signature(digest("printed"), "mismatch", TYPE, "")
NOTHING = "(nothing)"
OVERLAP = 1 << 16  # characters of a block that are searched again with the next


@dataclass(frozen=True)
class Differs:
    """A run passes if it prints the old line. The new one, and each third one, is a failure."""

    difference: Difference

    def __call__(self, outcome: Outcome) -> Outcome:
        if outcome.status != "pass":
            return outcome
        printed = lines.lines_of(outcome)
        if not printed.is_whole:
            return replace(outcome, status="error", reason=output.TOO_LONG)
        [line] = lines_in(printed, (self.difference,))
        side = self.difference.side(line)
        text = line.text.strip()[: lines.LONGEST] if line else NOTHING
        if side == "old":
            return outcome
        if side == "unclear":
            return replace(outcome, status="skip", reason=f"it prints a value in between: {text}")
        third = digest("printed", *self.difference.steady_part(line), "else")
        signature = replace(SOUGHT, id=SOUGHT.id if side == "new" else third, message=text)
        return replace(outcome, status="fail", signatures=(signature,))


@dataclass(frozen=True)
class Matches:
    """A run fails if the regex is found in its output, warnings included."""

    regex: str

    def __call__(self, outcome: Outcome) -> Outcome:
        if outcome.status not in ("pass", "fail"):
            return outcome
        printed = lines.lines_of(outcome)
        if (line := _first_match(self.regex, printed)) is not None:
            return replace(outcome, status="fail", signatures=(replace(SOUGHT, message=line),))
        if outcome.status == "pass" and not printed.is_whole:
            return replace(outcome, status="error", reason=output.TOO_LONG)
        return outcome


@lru_cache(maxsize=1024)  # a search asks about each run many times
def _first_match(regex: str, printed: lines.Output) -> str | None:
    for name in printed.logs:
        text = ""
        for block in output.blocks(printed.folder, name):
            overlap = text[-OVERLAP:]
            text = overlap[overlap.find("\n") + 1 :] + block
            if found := re.search(regex, text, re.MULTILINE):
                start = text.rfind("\n", 0, found.start()) + 1
                return text[start : start + lines.LONGEST].partition("\n")[0].strip()
    return None
