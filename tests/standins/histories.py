"""Generated commit histories, each with an oracle that knows why its last nightly fails.

A history is a few stories of one to three commits, shuffled together. A file is a column of slots,
in Python a function each, and what a build does follows from the words in them:

    BUG7, CURE7        it fails, unless the cure is anywhere in the build
    FUSE7, SPARK7      it fails if it has both, and the later is to blame
    USES7, CALLS7      Python that needs HAS7 in the binaries. Without it, the first fails just as
                       the bug does, and the second does not import
    PY7, CC7           one commit's Python and C++. Each alone fails just as the bug does
    BROKEN             it does not import
    NO_COMPILE         it does not build
"""

import random
import re
import tempfile
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

from standins.running import run_python
from standins.simulated import World, WorldProber

FILES = {
    "python": [f"torch/m{n}.py" for n in range(4)],
    "native": [f"torch/csrc/k{n}.cpp" for n in range(3)],
    "script": [".github/scripts/wheels.sh"],
}
SLOTS = 40
CALLS_EVERY_SLOT = f"""
from torch import m0, m1, m2, m3
for module in (m0, m1, m2, m3):
    for at in range({SLOTS}):
        getattr(module, f"f{{at}}")()
"""
_WORD = re.compile(r"\b[A-Z]{2,}\d*\b")


def words(files):
    return set(_WORD.findall(" ".join(files.values())))


def bugs(found):
    """The words that make a real build fail."""
    plain = {w for w in found if w.startswith("BUG") and f"CURE{w[3:]}" not in found}
    return plain | {w for w in found if w.startswith("SPARK") and f"FUSE{w[5:]}" in found}


def behaviour(installed):
    found = words(installed.files)

    def lacking(kind, needed):
        return any(w.startswith(kind) and needed + w[len(kind) :] not in found for w in found)

    if "BROKEN" in found or lacking("CALLS", "HAS"):
        return None
    misfits = lacking("USES", "HAS") or lacking("PY", "CC") or lacking("CC", "PY")
    return "after" if misfits or bugs(found) else "before"


class RecordingProber(WorldProber):
    """Really runs a build's Python when asked for a recording, so that lines are searched."""

    def can_record(self):
        return True

    def _behave(self, probe):
        outcome = super()._behave(probe)
        if not probe.job.record:
            return outcome
        folder = Path(tempfile.mkdtemp(dir=self.world.folder))
        with self.site_packages(probe.job.repro, probe.build) as site:
            assert run_python(site, CALLS_EVERY_SLOT, folder, probe.job.record) == 0
        return replace(outcome, log=str(folder))


@dataclass(frozen=True)
class Verdict:
    python_only: bool  # one commit is guilty, and it changes only Python
    causes: int
    named: bool
    innocent: bool  # was named
    missed: bool  # no guilty commit is named or a candidate
    listed: bool  # every guilty commit is named or a candidate
    recorded: bool  # lines were searched
    probes: int
    builds: int


class Generated:
    def __init__(self, folder, seed):
        self.dice, self.numbers = random.Random(seed), count(1)
        # Unasked, lines are searched only where overlays tell nothing, which is seldom.
        self.depth = "line" if seed % 2 else None
        self.world = World(folder)
        self.world.behaviour, self.history = behaviour, self.world.history
        self.world.lists_between, self.world.prober_class = True, RecordingProber
        self.slots = {path: ["-"] * SLOTS for paths in FILES.values() for path in paths}
        self.free = {path: self.dice.sample(range(SLOTS), SLOTS) for path in self.slots}
        self.history.land("Make room", {"torch/__init__.py": "", **self._text(self.slots)})
        self.origin = {}  # the commit that last brought in each bug
        self.native_episode = set()  # words
        self._play(self._stories())

    def _stories(self):
        dice = self.dice
        kinds = ["python"] * 12 + ["native"] * 3 + ["mixed", "script", "spark", "needs"]
        self.kinds = [dice.choice(kinds)]
        if dice.random() < 0.12:
            self.kinds.append(dice.choice(["python", "python", "native"]))
        episodes = dice.choices(["python", "python", "native"], k=dice.choice([0, 0, 1, 1, 2]))
        stories = [*map(self._lasting, self.kinds), *map(self._episode, episodes)]
        hazards = [self._mixed, self._needs_native, self._typo, self._reverted]
        if "native" not in episodes or self.is_python:  # else `needs_builds` may be in vain
            hazards.append(self._no_compile)
        stories += [story() for story in dice.choices(hazards, k=dice.randrange(5))]
        tidy = dice.choices(["python"] * 6 + ["native"] * 3 + ["script"], k=dice.randrange(2, 12))
        return stories + [iter([lambda kind=kind: self._land("Tidy", kind)]) for kind in tidy]

    def _play(self, stories):
        """Land the stories' commits in a random order, with nightlies among them."""
        self.before, self.shown = self.world.nightly(), []
        pace = self.dice.choice([0, 0.1, 0.25])
        while stories:
            story = self.dice.choice(stories)
            if (land := next(story, None)) is None:
                stories.remove(story)
                continue
            land()
            found = words(self.history.files())
            if self.dice.random() < pace and len(self.shown) < 6 and "BROKEN" not in found:
                self.world.nightly()
                self.shown.append(bugs(found))
        self.after = self.world.nightly()
        self.causes = bugs(words(self.history.files()))

    # Stories. Each yields its commits, ready to land.

    def _lasting(self, kind):
        n, dice = next(self.numbers), self.dice
        bug = f"BUG{n}"
        if kind == "spark":
            yield lambda: self._land("Use a kernel", "python", f"FUSE{n}")
            kind, bug = dice.choice(["python", "native"]), f"SPARK{n}"
        edits = {self._slot("python" if kind in ("mixed", "needs") else kind): bug}
        if kind == "needs":
            yield lambda: self._land("Add a kernel", "native", f"HAS{n}")
            edits[self._slot("python")] = f"{dice.choice(['USES', 'CALLS'])}{n}"
        if kind == "mixed":
            edits[self._slot("native")] = "tidy"
        yield lambda: self._blame(bug, self._commit("Break", edits))
        if kind != "script" and dice.random() < 0.2:
            first = self.origin[bug]
            yield lambda: self._revert(first, edits)
            yield lambda: self._blame(bug, self._commit("Break", edits, self.history.prs[first]))
        if kind != "script" and dice.random() < 0.12:
            yield lambda: self._commit("Reword", {next(iter(edits)): f"{bug} reworded"})

    def _episode(self, kind):
        n, slot = next(self.numbers), self._slot(kind)
        bug = f"BUG{n}"
        self.native_episode |= {bug} if kind == "native" else set()
        yield lambda: self._blame(bug, self._commit("Break for a while", {slot: bug}))
        yield self.dice.choice(
            [
                lambda: self._revert(self.origin[bug], [slot]),
                lambda: self._commit("Fix it there", {slot: "fixed"}),
                lambda: self._land("Fix it elsewhere", kind, f"CURE{n}"),
            ]
        )

    def _mixed(self):
        n = next(self.numbers)
        edits = {self._slot("python"): f"PY{n}", self._slot("native"): f"CC{n}"}
        yield lambda: self._commit("Change both halves", edits)

    def _needs_native(self):
        n, use = next(self.numbers), self.dice.choice(["USES", "CALLS"])
        yield lambda: self._land("Add a kernel", "native", f"HAS{n}")
        yield lambda: self._land("Use it", "python", f"{use}{n}")

    def _typo(self, kind="python", word="BROKEN"):
        slot = self._slot(kind)
        yield lambda: self._commit("Typo", {slot: word})
        yield lambda: self._commit("Mend", {slot: self.dice.choice(["-", "mended"])})

    def _no_compile(self):
        return self._typo("native", "NO_COMPILE")

    def _reverted(self):
        edits, landed = {self._slot(self.dice.choice(["python", "native"])): "harmless"}, []
        yield lambda: landed.append(self._commit("Harmless", edits))
        yield lambda: self._revert(landed[0], edits)

    # Commits

    def _slot(self, kind):
        path = self.dice.choice(FILES[kind])
        return path, self.free[path].pop()

    def _text(self, paths):
        texts = {}
        for path in paths:
            slot = 'def f{}():\n    return "{}"\n' if path in FILES["python"] else "{} = {}\n#\n"
            texts[path] = "".join(slot.format(*each) for each in enumerate(self.slots[path]))
        return texts

    def _edited(self, edits):
        for (path, at), word in edits.items():
            self.slots[path][at] = word
        return self._text({path for path, _ in edits})

    def _commit(self, title, edits, pr=None):
        return self.history.land(title, self._edited(edits), pr=pr)

    def _land(self, title, kind, word="tidy"):
        return self._commit(title, {self._slot(kind): word})

    def _revert(self, sha, slots):
        message = f'Revert "{self.history.subjects[sha]}"\n\nThis reverts commit {sha}.'
        return self.history.commit(message, self._edited(dict.fromkeys(slots, "-")))

    def _blame(self, bug, sha):
        self.origin[bug] = sha

    # The search, and the oracle

    @property
    def is_python(self):
        return set(self.kinds) <= {"python", "needs"}

    @property
    def needs_builds(self):
        """Whether one native bug hands over to another with no passing nightly between.

        No wheel and no overlay then shows that the first has gone.
        """
        since = max((at + 1 for at, shown in enumerate(self.shown) if not shown), default=0)
        return not self.is_python and any(
            shown & self.native_episode for shown in self.shown[since:]
        )

    def search(self):
        build = self.needs_builds or self.dice.random() < 0.25
        self.finding = self.world.deepen(
            self.before, self.after, from_source="always" if build else "never", depth=self.depth
        )
        return self.finding

    def verdict(self):
        finding, history = self.search(), self.history
        guilty = {self.origin[bug] for bug in self.causes}
        named = finding.culprit and finding.culprit.commit
        listed = guilty & {named, *finding.candidates}
        (first, *_) = guilty
        old, new = history.files(history.parent(first)), history.files(first)
        python = all(path in FILES["python"] for path in new if new[path] != old[path])
        return Verdict(
            python_only=python and len(guilty) == 1,
            causes=len(guilty),
            named=named in guilty,
            innocent=bool(named) and named not in guilty,
            missed=not listed,
            listed=listed == guilty,
            recorded=any(probe.job.record for probe in self.world.prober.ran),
            probes=len(self.world.prober.ran),
            builds=len(self.world.built),
        )


def verdict(seed):
    with tempfile.TemporaryDirectory() as folder:
        return Generated(Path(folder), seed).verdict()
