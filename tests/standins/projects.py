"""Generated projects whose commits, pins and torch all move, each with an oracle.

What a run does follows from the words in the project's files, its packages and its torch:

    BUG7, CURE7        it fails, unless the cure is anywhere
    FUSE7, SPARK7      it fails if it has both
    CALLS7, HAS7       the first does not import without the second
    BROKEN             it does not import

A mix of packages that object to each other fails just as the bug does.
"""

import contextlib
import json
import random
import tempfile
from dataclasses import dataclass, replace
from itertools import count, product
from pathlib import Path

from packaging.requirements import Requirement

from standins.histories import behaviour, bugs, words
from standins.prober import outcome_of
from standins.repo import History
from standins.simulated import NO_IMPORT, Installed, World, WorldProber
from torchbisect.investigate.flow import investigate
from torchbisect.model.plans import Job, Plan
from torchbisect_workers.envs import lockfile

VERSIONS = [f"1.{minor}" for minor in range(6)]
TORCHES = ["2.6.0", "2.7.0", "2.8.0", "2.9.0"]
FREE = ["alpha", "beta", "gamma", "delta"]
PACKAGES = [*FREE, "shell", "core", "plugin", "base"]
MODULES = [f"lib/m{n}.py" for n in range(3)]
SLOTS = 30


def needs(name, version):
    """`shell` and `core` cannot move apart, and `plugin` takes `base` along."""
    return {"shell": [f"core=={version}"], "plugin": [f"base>={version}"]}.get(name, [])


def agree(versions):
    asked = (Requirement(line) for name in versions for line in needs(name, versions[name]))
    return all(one.specifier.contains(versions.get(one.name, "0")) for one in asked)


def resolved(packages):
    """The versions, or None if there are none that fit."""
    pinned = lockfile.versions("\n".join(packages.pins))
    pinned.pop("torch", None)
    if not set(pinned.values()) <= set(VERSIONS):
        return None
    if packages.is_whole:
        return pinned
    preferred = lockfile.versions("\n".join(packages.preferred))
    choices = {name: [version] for name, version in pinned.items()}
    for one in map(Requirement, packages.requires):
        fitting = list(one.specifier.filter(reversed(VERSIONS)))
        fitting.sort(key=lambda version, name=one.name: version != preferred.get(name))
        choices[one.name] = fitting[:1] if one.name in FREE else fitting
    tries = (dict(zip(choices, each, strict=True)) for each in product(*choices.values()))
    return next(filter(agree, tries), None)


class ProjectWorld(World):
    def __init__(self, folder):
        super().__init__(folder)
        self.behaviour, self.lists_between, self.nightly_index = behaviour, True, False
        self.words = {(name, version): [] for name in PACKAGES for version in VERSIONS}
        self.project = History(folder / "project", {"train.py": "import lib\n"})
        top = self.project.path
        repro = replace(self.job.repro, workdir=top, script=top / "train.py", checkout=top)
        self.job = Job(repro, {}, 60)
        self.unfit_mixes = 0

    def search(self, good, bad, **options):
        self.project.check_out()
        self.prober = ProjectProber(self)
        context = self.context(prober=self.prober, good=good, bad=bad, **options)
        self.checkout = context.repositories.project(self.job.repro)
        return investigate(context, Plan(self.job.repro, (self.job,))).findings

    def environment(self, build):
        """Torch's files and the packages', or None if they cannot be installed."""
        if (versions := resolved(build.packages)) is None:
            return None
        files = {
            f"{name}/__init__.py": f"# {version}\n\n\n\n\n\n\n\n{self.words[name, version]}\n"
            for name, version in versions.items()
        }
        self.wheels[None] = replace(self.wheels[build.wheel], packages=versions)
        self.wheels[None] = replace(self.wheels[None], files=self.wheels[None].files | files)
        return self.installed(replace(build, wheel=None))

    # Catalog

    @property
    def target(self):
        return self.job.repro.target

    def releases_of(self, package, as_of=None, indexes=()):
        return VERSIONS


class ProjectProber(WorldProber):
    def submit(self, probe):
        super(WorldProber, self).submit(probe)

    def _behave(self, probe):
        world, build = self.world, probe.job.repro.beside(probe.build)
        if (installed := world.environment(build)) is None:
            return "error"
        listed = world.checkout.files(build.revision.tree)
        own = {name: world.checkout.content(blob).decode() for name, (_, blob) in listed.items()}
        side = behaviour(Installed(installed.files | own, {}))
        if not agree(installed.packages):
            side, world.unfit_mixes = "after", world.unfit_mixes + 1
        did = {"before": "pass", "after": self.signature, None: NO_IMPORT}[side]
        lock = json.dumps(installed.packages | {"torch": build.wheel.filename.split("-")[1]})
        return replace(outcome_of(probe, did), lock=lock, launcher="cold")

    def packages(self, outcome):
        return json.loads(outcome.lock or "{}")

    def dependencies(self, repro, project):
        raise AssertionError("these projects have no packaging")

    def unmet(self, repro, build):
        return []

    @contextlib.contextmanager
    def site_packages(self, repro, build):
        installed = self.world.environment(repro.beside(build))
        files = dict(installed.files)
        for name, version in installed.packages.items():
            lines = [f"Name: {name}", f"Version: {version}"]
            lines += (f"Requires-Dist: {line}" for line in needs(name, version))
            files[f"{name}-{version}.dist-info/METADATA"] = "\n".join(lines)
            files[f"{name}-{version}.dist-info/RECORD"] = f"{name}/__init__.py,,\n"
        with tempfile.TemporaryDirectory(dir=self.world.folder) as site:
            for path, text in files.items():
                Path(site, path).parent.mkdir(parents=True, exist_ok=True)
                Path(site, path).write_text(text)
            yield Path(site)


@dataclass(frozen=True)
class Verdict:
    kinds: tuple[str, ...]
    answered: bool  # a cause is named whole: each of its commits, and its package's release
    innocent: tuple[str, ...]  # the commits and packages that were named, and are no cause
    mended: bool  # a revert or a pin is offered
    unfit_mixes: int
    probes: int


class Generated:
    def __init__(self, folder, seed):
        self.dice, self.numbers = random.Random(seed), count(1)
        self.world = ProjectWorld(folder)
        self.project = self.world.project
        self.pins = dict.fromkeys(PACKAGES, 0) | {"torch": 0}
        self.slots = {path: ["-"] * SLOTS for path in MODULES}
        self.free = {path: self.dice.sample(range(SLOTS), SLOTS) for path in MODULES}
        self.unclaimed = self.dice.sample([*FREE, "shell", "plugin", "torch"], 7)
        self.origin = {}  # by word: the project's commit that last brought it in
        self.release_of = {}  # by word: its package, and the first version that has it
        self.torch_words = {}  # by the release's place
        self.merges = {}  # by the commit that each brought in
        stories = self._stories()
        self.good = self._commit("Begin")
        while stories:
            story = self.dice.choice(stories)
            if next(story, "end") == "end":
                stories.remove(story)
        self._publish_torch()

    def _stories(self):
        dice = self.dice
        kinds = ["code", "merge", "pin", "pin", "together", "together", "both", "code and pin"]
        self.kinds = dice.choices(kinds, k=2 if dice.random() < 0.1 else 1)
        stories = [getattr(self, f"_{kind.replace(' ', '_')}")() for kind in self.kinds]
        others = [self._reverted, self._mended_by_a_release, self._rolled_back]
        others += [self._typo, self._mistyped_pin, self._needs_a_release, self._harmless_merge]
        stories += [story() for story in dice.choices(others, k=dice.randrange(5))]
        return stories + [self._upkeep() for _ in range(dice.randrange(3, 20))]

    # Stories. Each lands a commit, and yields.

    def _code(self):
        bug, slot = f"BUG{next(self.numbers)}", self._slot()
        yield self._commit("Break", {slot: bug})
        if self.dice.random() < 0.25:
            yield self._commit(f"Revert\n\nThis reverts commit {self.origin[bug]}.", {slot: "-"})
            yield self._commit("Break again", {slot: bug})

    def _merge(self):
        yield self._branch(f"BUG{next(self.numbers)}")

    def _pin(self, word=None, edits=None):
        name, at = self._planted(word or f"BUG{next(self.numbers)}")
        yield self._commit("Bump", edits, self._bumped(name, at))
        if self.dice.random() < 0.3:
            yield self._commit("Bump again", None, self._bumped(name, self.pins[name]))

    def _together(self):
        n = next(self.numbers)
        steps = [self._pin(f"SPARK{n}"), self._call(f"FUSE{n}")]
        self.dice.shuffle(steps)
        for step in steps:
            yield from step

    def _both(self):
        n = next(self.numbers)
        yield from self._pin(f"SPARK{n}", {self._slot(): f"FUSE{n}"})

    def _code_and_pin(self):
        """One commit changes both, and only one of them is to blame."""
        bug = f"BUG{next(self.numbers)}"
        if self.dice.random() < 0.5:
            yield from self._pin(bug, {self._slot(): "tidy"})
        else:
            yield self._commit("Break", {self._slot(): bug}, self._bumped(self._claim(), 1))

    def _call(self, word):
        yield self._commit("Call", {self._slot(): word})

    def _reverted(self):
        bug, slot = f"BUG{next(self.numbers)}", self._slot()
        yield self._commit("Break for a while", {slot: bug})
        revert = f"Revert\n\nThis reverts commit {self.origin[bug]}."
        yield self._commit(*self.dice.choice([(revert, {slot: "-"}), ("Fix", {slot: "fixed"})]))

    def _mended_by_a_release(self):
        name = self._claim(FREE)
        self.world.words[name, VERSIONS[2]].append(f"BUG{next(self.numbers)}")
        yield self._commit("Bump", None, {name: 2})
        yield self._commit("Bump to the fix", None, self._bumped(name, 3))

    def _rolled_back(self):
        name, at = self._planted(f"BUG{next(self.numbers)}")
        before = {each: self.pins[each] for each in self._bumped(name, at)}
        yield self._commit("Bump", None, self._bumped(name, at))
        yield self._commit("Roll back", None, before)

    def _typo(self):
        slot = self._slot()
        yield self._commit("Typo", {slot: "BROKEN"})
        yield self._commit("Mend", {slot: "-"})

    def _mistyped_pin(self):
        name = self._claim(FREE)
        yield self._commit("Bump", None, {name: 99})
        yield self._commit("Mend the pin", None, {name: 1})

    def _needs_a_release(self):
        n = next(self.numbers)
        name, at = self._planted(f"HAS{n}")
        yield self._commit("Use it", {self._slot(): f"CALLS{n}"}, self._bumped(name, at))

    def _harmless_merge(self):
        yield self._branch("tidy")

    def _upkeep(self):
        if len(self.unclaimed) > 4 and self.dice.random() < 0.3:
            yield self._commit("Upkeep", None, self._bumped(self._claim(), 1))
        else:
            yield self._commit("Tidy", {self._slot(): "tidy"})

    # Commits and releases

    def _slot(self):
        path = self.dice.choice(MODULES)
        return path, self.free[path].pop()

    def _claim(self, among=None):
        """A package whose pin no other story moves."""
        for name in self.unclaimed:
            if among is None or name in among:
                self.unclaimed.remove(name)
                return name
        raise CrowdedError

    def _planted(self, word):
        """The package to move, and the place of its first release that has the word."""
        name = self._claim()
        at = self.dice.randrange(1, len(TORCHES if name == "torch" else VERSIONS))
        if name == "torch":
            self.torch_words[at] = word
            self.release_of[word] = name, TORCHES[at]
            return name, at
        holder = self.dice.choice([name, {"shell": "core", "plugin": "base"}.get(name, name)])
        for version in VERSIONS[at:]:
            self.world.words[holder, version].append(word)
        self.release_of[word] = holder, VERSIONS[at]
        return name, at

    def _bumped(self, name, least):
        to = self.dice.randrange(least, len(TORCHES if name == "torch" else VERSIONS))
        return dict.fromkeys([name, {"shell": "core", "plugin": "base"}.get(name, name)], to)

    def _files(self):
        slot = 'def f{}():\n    return "{}"\n\n\n\n\n\n\n'
        files = {p: "".join(slot.format(*e) for e in enumerate(self.slots[p])) for p in MODULES}
        pins = (f"{name}=={self._version(name)}\n" for name in sorted(self.pins))
        return files | {"requirements.txt": "".join(pins)}

    def _version(self, name):
        return TORCHES[self.pins[name]] if name == "torch" else f"1.{self.pins[name]}"

    def _present(self):
        found = words(self._files())
        for name in (name for name in PACKAGES if self.pins[name] < len(VERSIONS)):
            found.update(self.world.words[name, self._version(name)])
        return found | {word for at, word in self.torch_words.items() if at <= self.pins["torch"]}

    def _commit(self, title, edits=None, pins=None, branch="main"):
        before = self._present()
        for (path, at), word in (edits or {}).items():
            self.slots[path][at] = word
        self.pins |= pins or {}
        sha = self.project.commit(title, self._files(), branch)
        self.origin |= dict.fromkeys(self._present() - before, sha)
        return sha

    def _branch(self, word):
        """Three commits on a branch, one with the word, merged once main has moved."""
        self.project.branch("side")
        own = ["tidy", "tidy", word]
        self.dice.shuffle(own)
        shas = [self._commit("Work", {self._slot(): each}, branch="side") for each in own]
        self.project.commit("Meanwhile", {f"notes{next(self.numbers)}.md": "-"})
        merge = self.project.commit("Merge", self._files(), merging=[shas[-1]])
        self.merges |= dict.fromkeys(shas, merge)

    def _publish_torch(self):
        self.in_torch = {}  # by word: the commit of torch that has it
        for at, version in enumerate(TORCHES):
            self.world.filler(2)
            if word := self.torch_words.get(at):
                self.in_torch[word] = self.world.history.land("Change", {f"torch/w{at}.py": word})
            self.world.release(version)

    # The search, and the oracle

    def causes(self):
        """The words of each."""
        found = bugs(self._present())
        return [[w, f"FUSE{w[5:]}"] if w.startswith("SPARK") else [w] for w in sorted(found)]

    def verdict(self):
        self.findings = findings = self.world.search(f"rev:{self.good}", "rev:main")
        commits = {f.culprit.commit for f in findings if f.culprit and f.culprit.commit}
        for each in findings:
            if any("more than one cause" in note for note in each.notes):
                commits.update(each.candidates)
        packages = {
            (f.package or "torch", f.after)
            for f in findings
            if f.cause in ("package", "torch") and f.evidence != "revision"
        }
        causes = self.causes()
        guilty_words = [word for cause in causes for word in cause]
        guilty = {self.origin[word] for word in guilty_words}
        guilty |= {self.merges[sha] for sha in guilty & self.merges.keys()}
        guilty |= {self.in_torch[word] for word in guilty_words if word in self.in_torch}
        releases = {self.release_of[word] for word in guilty_words if word in self.release_of}

        def is_named(word):
            if word not in self.release_of:
                return self.origin[word] in commits
            return self.release_of[word] in packages

        return Verdict(
            kinds=tuple(self.kinds),
            answered=any(
                all(map(is_named, cause)) and any(self.origin[word] in commits for word in cause)
                for cause in causes
            ),
            innocent=(*(commits - guilty), *map(str, packages - releases)),
            mended=any(finding.diagnosis.workarounds for finding in findings),
            unfit_mixes=self.world.unfit_mixes,
            probes=len(self.world.prober.ran),
        )


class CrowdedError(Exception):
    """The stories want more packages than there are."""


def generated(folder, seed):
    attempts = count()
    while True:
        attempt = next(attempts)
        with contextlib.suppress(CrowdedError):
            return Generated(folder / str(attempt), f"{seed} {attempt}")


def verdict(seed):
    with tempfile.TemporaryDirectory() as folder:
        return generated(Path(folder), seed).verdict()
