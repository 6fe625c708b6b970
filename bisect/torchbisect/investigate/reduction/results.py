"""Turns a script that shows the finding into the file to hand over, and confirms that file cold."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from packaging.utils import canonicalize_name

from torchbisect.config.pasted.python_text import imported
from torchbisect.failures.remedies import package_for
from torchbisect.investigate import messages
from torchbisect.investigate.reduction.judge import Judge, Shown
from torchbisect.investigate.reduction.sides import Side
from torchbisect.model.records import Reduced, Signature
from torchbisect.model.text import headline
from torchbisect.probes.commands import script_launch, shell_line
from torchbisect.probes.probe_queue import CANDIDATE
from torchbisect.reduce import finishing, numbers
from torchbisect.reduce.facts import Facts
from torchbisect.reduce.script import SWITCH, Script, Setting

STEPS_BACK = (0, 1, 3, 7)  # from the smallest script, to those that are tried cold in turn
_CANDIDATE_FILE = re.compile(rf'(?<=[/(]){re.escape(CANDIDATE)}(?=[":])')  # in tracebacks and hangs
_CANDIDATE_LINE = re.compile(rf" \({re.escape(CANDIDATE)}:\d+\)")  # where a hang was


class Scrubber(Protocol):
    def __call__(self, text: str) -> str: ...

    def python(self, source: str) -> str: ...


@dataclass(frozen=True)
class Writer:
    judge: Judge
    file: str  # its name
    scrub: Scrubber
    packages: dict[str, str]  # the version of each on the bad side

    def scrubbed(self, script: Script) -> Script:
        """A script that is to stand alone must do so without its secrets and private paths."""
        script = finishing.with_strings_of(script, self.scrub.python(script.text))
        variables = tuple(
            Setting(name, *(text and self.scrub(text) for text in values))
            for name, *values in script.launch.variables
        )
        return replace(script, launch=script.launch._replace(variables=variables))

    def draft(self, shown: Shown, facts: Facts) -> Reduced:
        *_, plainest = self._endings(shown)
        reads = () if shown.script.is_alone else facts.names_of("read")
        reduced = self._written(shown, plainest, is_confirmed=False)
        return replace(reduced, reads=tuple(map(self.scrub, reads)))

    def confirmed(self, scripts: Sequence[Shown]) -> Reduced | None:
        """The latest of these that holds when it is launched cold, as the very file."""
        alone = [each for each in reversed(scripts) if each.script.is_alone]
        runner = self.judge.runner
        for shown in (alone[back] for back in STEPS_BACK if back < len(alone)):
            for script in self._endings(shown):
                runner.lab.say(messages.CONFIRMING_SCRIPT)
                reduced = self._written(shown, script, is_confirmed=True)
                cold = runner.finish(self.judge.cold(script, reduced.script))
                if isinstance(cold, Shown):
                    return replace(reduced, signature=self._under_its_name(cold.signature))
        return None

    def _under_its_name(self, signature: Signature | None) -> Signature | None:
        if signature is None:
            return None
        message, traceback = (
            _CANDIDATE_FILE.sub(lambda _: self.file, text)
            for text in (signature.message, signature.traceback)
        )
        return replace(signature, message=message, traceback=traceback)

    def _endings(self, shown: Shown) -> Iterator[Script]:
        """The script as it could be handed over, the best way first."""
        script, difference = shown.script, shown.difference
        endings = [script]
        if difference:
            endings = [numbers.against_good_value(script, difference)]
            has_eager = any(side.is_eager for side in self.judge.sides)
            if has_eager and not isinstance(difference.good, str) and not script.launch.ranks:
                endings.insert(0, numbers.against_eager(script, difference))
        return map(finishing.with_imports_joined, map(finishing.with_variables_inside, endings))

    def _written(self, shown: Shown, script: Script, *, is_confirmed: bool) -> Reduced:
        sides, ranks = self.judge.sides, script.launch.ranks
        # Formatting and the heading move the script's lines.
        seen = _CANDIDATE_LINE.sub("", headline(shown.signature)) if shown.signature else ""
        if shown.difference:
            seen = messages.value_differs(shown.difference.bad, shown.difference.good)
        reduced = Reduced(
            script="",
            command=shell_line([script_launch(self.file, ranks)]),
            seen=self.scrub(seen),
            fails=tuple(side.name for side in sides if side.fails),
            passes=tuple(self._name_of(side, script) for side in sides if not side.fails),
            is_alone=script.is_alone,
            is_confirmed=is_confirmed,
            requires=self._requirements(script),
            ranks=ranks,
        )
        sentences = map(self.scrub, messages.script_heading(reduced, sides[0].trial.base))
        code = finishing.formatted(self.scrub.python(script.text))
        return replace(reduced, script=finishing.heading(sentences, reduced.requires) + code)

    def _name_of(self, side: Side, script: Script) -> str:
        if not side.cell:
            return side.name
        switch = SWITCH if SWITCH in script.text else None
        return messages.with_the_switch(side.name, switch, self.judge.runner.ranks_of_cell)

    def _requirements(self, script: Script) -> tuple[str, ...]:
        """With any other package come all that the repro asks for, since one may need another."""
        others, job = imported(script.tree) - {"torch", "numpy"}, self.judge.runner.job
        asked = [need.name for need in job.repro.requires] if others else []
        names = dict.fromkeys(
            [*(canonicalize_name(package_for(n)) for n in sorted(others)), *asked]
        )
        return tuple(f"{name}=={self.packages[name]}" for name in names if name in self.packages)
