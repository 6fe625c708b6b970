"""Chooses which cuts to try together, when each trial takes seconds. It runs nothing.

Every pass proposes cuts, each with a guess at its chance. The group with the most to gain is tried,
as in probabilistic delta debugging. A group that fails is remembered as holding a cut that must not
be made, so its members' chances fall until they are tried in ever smaller groups.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from torchbisect.reduce import inlining, isolating, known, simplifying
from torchbisect.reduce.cut import Cut, Subject, made, reach
from torchbisect.reduce.facts import Facts, Vocabulary
from torchbisect.reduce.script import Script
from torchbisect.reduce.tidy import Tidier

Pass = Callable[[Subject], Iterator[Cut]]
PASSES: Sequence[Pass] = (
    known.never_ran,
    known.unused,
    known.known_values,
    known.built_directly,
    known.seeded_tensors,
    known.made_up_text,
    known.fewer_rounds,
    known.simpler_launch,
    isolating.one_part_alone,
    simplifying.delete_statements,
    simplifying.unwrap_blocks,
    simplifying.keep_operands,
    simplifying.drop_parts,
    simplifying.plain_messages,
    simplifying.drop_inputs,
    simplifying.full_names,
    simplifying.smaller_sizes,
    inlining.inline_functions,
    inlining.inline_variables,
    inlining.inline_contexts,
    inlining.dissolve_classes,
    inlining.own_names,
)

# These move statements, so one of the traceback's may go, and the failure stay.
_MOVING = (
    "inline_functions",
    "inline_variables",
    "inline_contexts",
    "dissolve_classes",
    "unwrap_blocks",
    "fewer_rounds",
)

LEAST_CHANCE = 0.03
LEAST_EXPECTED = 0.7  # nodes that a cut is expected to save, for it to be worth a trial
SURE = 0.95  # a cut this likely is not first made by itself, to see what it really saves
PROVEN = 0.97  # the chance of one that held beside other cuts
AGAIN = 0.3  # what is left of its chance, when one that failed is tried on a much smaller script
BOLDNESS = 1.5  # a trial that holds takes more runs than one that fails, so groups are larger
RASH = 20  # the most that a cut counts for, if it takes the compiler away: that seldom holds
SAME_NUMBERS = 0.25  # what is left of a chance, when no number may change
STALE = 0.8  # of its size, below which a script is much smaller


class Key(NamedTuple):
    name: str  # of the pass
    target: Hashable
    guess: float  # with another, it is no longer the cut that once failed
    keeps_calls: bool = False  # those whose results the cut leaves unused


@dataclass(frozen=True, eq=False)
class Attempt:
    script: Script
    base: Script
    keys: frozenset[Key]
    replaces_data: bool

    @property
    def names(self) -> list[str]:
        return [each.__name__ for each in PASSES if any(k.name == each.__name__ for k in self.keys)]


class Shrinker:
    def __init__(
        self, script: Script, facts: Facts, vocabulary: Vocabulary, *, keeps_numbers: bool = False
    ) -> None:
        """With `keeps_numbers`, only cuts of data may change a number, so they go by themselves."""
        self._vocabulary, self._keeps_numbers = vocabulary, keeps_numbers
        self._failed: list[frozenset[Key]] = []
        self._erring: dict[str, frozenset[Key]] = {}
        self._held: dict[Key, float] = {}
        self._failures: dict[Key, int] = {}  # in earlier sweeps
        self._busy: set[Key] = set()
        self._rejected: set[Hashable] = set()
        self._gains: dict[Key, float] = {}  # as measured
        self._measured_at = self._swept_at = script.size
        self.best, self.facts = script, facts
        self._propose()

    def learn(self, facts: Facts) -> None:
        self.facts = facts
        self._propose()

    def next(self) -> Attempt | None:
        """None if there is nothing to try, until one of those under way has been told."""
        while group := self._most_promising():
            keys = frozenset(group)
            script = self._made(list(group))
            if script and _identity(script) not in self._rejected | {_identity(self.best)}:
                self._busy |= keys
                replaces_data = any(self._cuts[key].replaces_data for key in keys)
                return Attempt(script, self.best, keys, replaces_data)
            self._fail(keys)
        return None

    def sweep_again(self) -> bool:
        """Forget the failures, if the script has shrunk since. Then it is worth going on."""
        if self.best.size >= self._swept_at:
            return False
        for key in {key for keys in self._failed if len(keys) == 1 for key in keys}:
            self._failures[key] = self._failures.get(key, 0) + 1
        self._failed, self._gains, self._swept_at = [], {}, self.best.size
        return True

    # What came of an attempt

    def rejected(self, attempt: Attempt, error: str | None = None) -> None:
        """`error` names another failure that it had. Groups that share one share its cause."""
        self._busy -= attempt.keys
        self._rejected.add(_identity(attempt.script))
        keys = attempt.keys
        if error:
            keys = (keys & self._erring.get(error, keys)) or keys
            self._erring[error] = keys
        self._fail(keys)

    def withdrawn(self, attempt: Attempt) -> None:
        self._busy -= attempt.keys

    def go_back(self, script: Script) -> None:
        """To an earlier best. The cuts since then are no longer taken to hold."""
        self.best, self._held, self._gains = script, {}, {}
        self._propose()

    def is_overtaken(self, attempt: Attempt) -> bool:
        """Whether the best script has since become one that this would not improve on."""
        return attempt.base is not self.best and _rank(attempt.script) >= _rank(self.best)

    def promising(self, attempt: Attempt) -> None:
        """It was overtaken, after it had shown the finding."""
        self._busy -= attempt.keys
        self._held |= dict.fromkeys(attempt.keys, PROVEN ** (2 / len(attempt.keys)))

    def accepted(self, attempt: Attempt, script: Script) -> None:
        """`script` is the attempt's, with what its runs have shown."""
        self.promising(attempt)
        self._failed = [rest for keys in self._failed if (rest := keys - attempt.keys)]
        self.best = script
        self._propose()
        # One that is proposed again has changed nothing that lasts.
        self._failed += [frozenset([key]) for key in self._cuts if key in attempt.keys]

    def _fail(self, keys: frozenset[Key]) -> None:
        self._failed.append(keys)
        if len(keys) == 1 and not (key := next(iter(keys))).keeps_calls and key in self._cuts:
            self._add_gentle(key)

    def _add_gentle(self, key: Key) -> None:
        cut = self._cuts[key]
        self._cuts[key._replace(keeps_calls=True)] = replace(cut, chance=cut.chance * AGAIN)

    # Choosing

    def _propose(self) -> None:
        self._subject = Subject(self.best, self.facts, self._vocabulary, self._keeps_numbers)
        self._tidier = Tidier(self.best, self.facts)
        self._cuts = {
            Key(each.__name__, cut.target, cut.chance): cut
            for each in PASSES
            for cut in map(self._doubted, each(self._subject))
        }
        for key in [key for keys in self._failed if len(keys) == 1 for key in keys]:
            if key in self._cuts and not key.keeps_calls:
                self._add_gentle(key)
        self._guesses = {key: self._subject.gain(cut) for key, cut in self._cuts.items()}
        if self.best.size < STALE * self._measured_at:
            self._gains, self._measured_at = {}, self.best.size

    def _doubted(self, cut: Cut) -> Cut:
        """A guess is that the finding survives. That every number does is less likely."""
        if self._keeps_numbers and cut.chance < 0.9 and not cut.replaces_data:
            return replace(cut, chance=cut.chance * SAME_NUMBERS)
        return cut

    def _chances(self) -> dict[Key, float]:
        chances = {
            key: self._held.get(key, cut.chance * AGAIN ** self._failures.get(key, 0))
            for key, cut in self._cuts.items()
        }
        for keys in sorted(self._failed, key=len):
            if keys <= chances.keys():  # else the one at fault may be gone
                together = math.prod(chances[key] for key in keys)
                chances |= {key: (chances[key] - together) / (1 - together) for key in keys}
        return {
            k: chance
            for k, chance in chances.items()
            if chance >= LEAST_CHANCE and k not in self._busy
        }

    def _gain(self, key: Key) -> float:
        return self._gains.get(key, self._guesses.get(key._replace(keeps_calls=False), 0))

    def _most_promising(self) -> dict[Key, float]:
        """A cut that replaces the whole program goes alone, and so competes with the rest."""
        chances = self._chances()
        alone = {key: chances.pop(key) for key in list(chances) if self._cuts[key].last}
        groups = [self._group(chances), self._group(alone)]
        return max(groups, key=lambda each: sum(map(self._gain, each)) * math.prod(each.values()))

    def _group(self, chances: dict[Key, float]) -> dict[Key, float]:
        """Cuts are added while that raises what the trial is expected to save."""

        def odds(key: Key) -> float:
            return self._gain(key) * chances[key] / (1 - chances[key])

        def is_worth_it(key: Key) -> bool:
            return self._gain(key) * chances[key] >= LEAST_EXPECTED

        group: dict[Key, float] = {}
        reached, total = set[int](), 0.0
        waiting = sorted((key for key in chances if is_worth_it(key)), key=odds)
        while waiting and BOLDNESS * odds(key := waiting.pop()) > total:
            if key not in self._gains and chances[key] < SURE:
                self._gains[key] = self._measure(key)
                if is_worth_it(key):
                    waiting = sorted([*waiting, key], key=odds)
                continue
            own = reach(self._cuts[key], self.best)
            if reached.isdisjoint(own) and self._goes_with(key, group):
                group[key], total = chances[key], total + self._gain(key)
                reached |= own
        return group

    def _goes_with(self, key: Key, group: dict[Key, float]) -> bool:
        if not group:
            return True
        cut, other = self._cuts[key], next(iter(group))
        if self._keeps_numbers and cut.replaces_data != self._cuts[other].replaces_data:
            return False
        if key.keeps_calls != other.keeps_calls or cut.last or self._cuts[other].last:
            return False
        return not any(key in keys and keys <= {key, *group} for keys in self._failed)

    def _measure(self, key: Key) -> float:
        """What the cut really saves: nothing if it breaks the script, or has been tried."""
        script, cut = self._made([key]), self._cuts[key]
        if script is None or _identity(script) in self._rejected:
            return 0.0
        greedy = self._made([key._replace(keeps_calls=False)]) if key.keeps_calls else None
        if greedy and greedy.text == script.text:
            return 0.0
        if not (cut.last or key.name in _MOVING) and self.best.path - script.by_id.keys():
            return 0.0
        saved = self.best.size - script.size
        if "compile" in self.best.text and "compile" not in script.text:
            return min(saved, RASH)
        if cut.last:
            return saved
        return saved + cut.worth + self._subject.effects_gone(script)

    def _made(self, keys: Sequence[Key]) -> Script | None:
        cuts = [self._cuts[key] for key in keys]
        return made(self.best, cuts, self._tidier, keeps_calls=keys[0].keeps_calls)


def _identity(script: Script) -> Hashable:
    return script.text, script.launch


def _rank(script: Script) -> tuple[bool, int]:
    return not script.is_alone, script.size
