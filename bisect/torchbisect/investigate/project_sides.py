"""From `--good` and `--bad` as revisions or locks to two builds, and the window between them."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import date
from functools import cache, partial
from pathlib import Path
from urllib.parse import unquote

from torchbisect.builds import urls
from torchbisect.config.lockfiles import Declared, LockReader
from torchbisect.config.project_files import PACKAGING
from torchbisect.git.trees import Checkout
from torchbisect.investigate import messages
from torchbisect.investigate.context import Context
from torchbisect.investigate.project_builds import (
    ProjectBuilds,
    crossed,
    on_torch,
    whole,
    with_others,
)
from torchbisect.model.builds import Build, Entry, Packages, Revision, Window
from torchbisect.model.errors import InfraError, UntestableError, UsageError
from torchbisect.model.plans import Job, Plan
from torchbisect.model.protocols import Unmet
from torchbisect.model.records import Outcome
from torchbisect.model.sides import WORKING_TREE, Side, day_in
from torchbisect.plumbing.imports import with_imports
from torchbisect.probes.commands import python_call
from torchbisect.probes.resolver_input import is_torch_of, local_wheel, name_of, of_another_torch
from torchbisect.probes.warm_plan import entry_files
from torchbisect_workers.envs import lockfile
from torchbisect_workers.types import public_version

MOST_BACK = 2000  # commits, when no good one is named
_OF_GIT = re.compile(r"\S+ @ git\+\S+@([0-9a-f]{40})(?:#.*subdirectory=([^&]+).*|#.*)?")


def project_window(
    context: Context, plan: Plan, sides: tuple[Side, Side], tests: Sequence[str] = ()
) -> Window:
    """The older side, then any revisions between with the newer side's torch or lock, then that."""
    made = ProjectSides(context, plan, sides, tests)
    good, bad = made.good, made.bad
    if replace(good, label=bad.label) == bad:
        raise UsageError(messages.same_sides(sides[0].lock is not None))
    backwards = context.options.find == "fix" and sides[0].is_of_project
    if good.revision and bad.revision and good.revision.commit != bad.revision.commit:
        backwards = made.checkout.repository.descends(good.revision.commit, bad.revision.commit)
    old, new = (bad, good) if backwards else (good, bad)
    window = between(made.builds, old, new)
    given = [side.is_of_project for side in sides]
    return replace(
        window, old_end_given=given[0], new_end_given=given[1], reversed=backwards, notes=made.notes
    )


def between(builds: ProjectBuilds, old: Build, new: Build) -> Window:
    """Neighbours differ in their commit and what that brings, or else not in their commit."""
    if not (old.revision and new.revision) or old.revision.commit == new.revision.commit:
        return Window((old, new))
    first, last = old.revision.commit, new.revision.commit
    shas = builds.checkout.repository.line(first, last)
    start = [old]
    if replace(turn := builds.at(new, first), label=old.label) != old:
        start = [replace(old, label=f"{turn.label}+{messages.AS_IT_WAS}"), turn]
    inside = [builds.listed(new, sha) for sha in shas[1:-1]]
    return Window(
        (*start, *inside, new),
        "commit",
        prepare=builds.prepared,
        is_ready=lambda build: bool(build.revision and build.revision.tree),
    )


def as_of_its_day(context: Context, plan: Plan, window: Window) -> Window | None:
    """The window, led by its oldest revision with the packages of its own time.

    None if nothing was left to the resolver, or the user has named a day.
    """
    old, builds = window.builds[0], ProjectBuilds(context, plan.repro)
    if not (old.revision and old.packages) or old.revision.brings == "files" or plan.repro.as_of:
        return None
    if window.reversed or not window.old_end_given:
        return None
    day = builds.checkout.repository.day(old.revision.commit)
    then = builds.at(replace(old, packages=replace(old.packages, as_of=day)), old.revision.commit)
    if then.unavailable or day >= date.today().isoformat() or old.interpreter:
        return None
    then = replace(then, label=f"{old.revision.commit}+{messages.as_of(day)}")
    notes = (*window.notes, messages.took_packages_of(day))
    return replace(window, builds=(then, *window.builds), notes=notes)


def recorded_sides(
    context: Context, plan: Plan, torch: Build, then: Outcome, now: Outcome
) -> tuple[Build, Build] | None:
    """The revision and lock of an earlier run, and today's, on one torch. None if they are alike.

    Raises InfraError if the repository no longer has that revision.
    """
    builds, (old, new) = ProjectBuilds(context, plan.repro), map(context.prober.lock, (then, now))
    if not (old and new):
        return None
    good = replace(
        torch, label=messages.THE_LOCK_THEN, packages=whole(old.splitlines(), Packages())
    )
    bad = replace(torch, label=messages.THE_LOCK_NOW, packages=whole(new.splitlines(), Packages()))
    if not (then.project_commit and plan.repro.checkout):
        return (good, bad) if old != new else None
    checkout, first = builds.checkout, then.project_commit
    if not checkout.repository.held(first):
        repository = checkout.repository
        raise InfraError(
            messages.no_such_revision(first[:12], repository.name, repository.is_shallow)
        )
    last = checkout.working_commit
    if first == last or checkout.repository.descends(first, last):
        return (good, bad) if old != new else None
    revision = Revision(last, laid=laid_over(checkout, plan.jobs, [first, last]))
    like = Packages(preferred=tuple(lockfile.pins(new).values()))
    bad = builds.at(
        replace(torch, revision=replace(revision, brings="dependencies"), packages=like), last
    )
    good = builds.at(crossed(bad, bad, old), first)
    return None if good.unavailable or bad.unavailable else (good, bad)


class ProjectSides:
    """The good and the bad side as builds. Raises UsageError."""

    def __init__(
        self, context: Context, plan: Plan, sides: tuple[Side, Side], tests: Sequence[str] = ()
    ) -> None:
        """`tests` are IDs that the command may not name, and that a side may lack."""
        self._context, self._repro = context, plan.repro
        target = context.catalog.target
        self._python = target.python
        self.builds, self.notes = ProjectBuilds(context, plan.repro), tuple[str, ...]()
        self._content = cache(_content)  # a pipe can be read only once
        locked = [self._locked_commit(side) for side in sides]
        self._locked_commits_differ = locked[0] != locked[1]
        commits = self._commits(sides, locked)
        jobs = [replace(job, tests=(*job.tests, *tests)) for job in plan.jobs]
        laid = laid_over(self.checkout, jobs, commits) if all(commits) else ()
        ends = [self._end(side, sha, laid) for side, sha in zip(sides, commits, strict=True)]
        unmet = self._unmet(ends)
        self.good, self.bad = (self._without(end, unmet) for end in ends)
        if self.good.label == self.bad.label:
            self.good, self.bad = _named_apart(sides, self.good, self.bad)
        if laid:
            self._note(messages.laid_over([name for name, _ in laid]))
        if any(commits) and self.checkout.uncloned:
            self._note(messages.left_empty(sorted(self.checkout.uncloned)))

    @property
    def checkout(self) -> Checkout:
        return self.builds.checkout

    # Which commits

    def _commits(self, sides: tuple[Side, Side], locked: Sequence[str | None]) -> list[str | None]:
        """Each side's commit, or None for both if two locks run the files on the disk."""
        specs = [side.revision or own for side, own in zip(sides, locked, strict=True)]
        if not any(specs):
            is_installed = any(self._installs_project(side) for side in sides)
            if not all(side.lock for side in sides) and not self._repro.checkout:
                raise UsageError(messages.ONE_LOCK)
            if all(side.lock for side in sides) and not is_installed:
                return [None, None]
        bad = self._commit(specs[1] or WORKING_TREE, "HEAD")
        if not sides[0].is_of_project:
            return [self.checkout.repository.oldest(bad, MOST_BACK), bad]
        return [self._commit(specs[0] or WORKING_TREE, bad), bad]

    def _commit(self, spec: str, tip: str) -> str:
        """A date is the last commit by then, on the way to `tip`."""
        repository = self.checkout.repository
        if spec == WORKING_TREE:
            return self.checkout.working_commit
        found = repository.as_of(day, tip) if (day := day_in(spec)) else repository.find(spec)
        if not found:
            raise UsageError(
                messages.no_such_revision(spec, repository.name, repository.is_shallow)
            )
        return found

    def _locked_commit(self, side: Side) -> str | None:
        """Where `pip freeze` saw the project itself. At HEAD, that was the working tree."""
        lines = self._read(side, None).declared.pins.values() if side.lock else ()
        sha = next((found[1] for found in filter(None, map(self._as_own_commit, lines))), None)
        return WORKING_TREE if sha and sha == self.checkout.repository.held("HEAD") else sha

    def _as_own_commit(self, pin: str) -> re.Match[str] | None:
        if not ((found := _OF_GIT.fullmatch(pin)) and self._repro.checkout):
            return None
        # A submodule's commits can be read too, but they share no history with the project's.
        return found if self.checkout.repository.git.maybe("merge-base", found[1], "HEAD") else None

    def _installs_project(self, side: Side) -> bool:
        top = self._repro.checkout
        folders = self._lock(side, None).folders if side.lock else {}
        return bool(top) and any(top and folder.is_relative_to(top) for folder in folders)

    # Which packages, and which torch

    def _end(self, side: Side, sha: str | None, laid: tuple[tuple[str, Entry], ...]) -> Build:
        spec = side.build or self._context.options.torch
        torch = self._held(spec) if spec else None
        if side.lock and torch and torch.interpreter:
            raise UsageError(messages.NO_LOCK_ON_INTERPRETER)
        is_named = sha and (side.revision or not side.lock or self._locked_commits_differ)
        label = self.builds.label(sha or "") if is_named else side.lock or ""
        build = Build("release", label, "", self._python)
        if sha:
            like = Revision(sha, "", laid, "files" if side.lock else "packages")
            like = like if torch or side.lock else replace(like, brings="torch")
            try:
                build = replace(build, revision=self.checkout.revision(like, sha, {}))
            except UntestableError as error:
                raise UsageError(f"{build.name} cannot be used: {error}.") from None
        declared = self._lock(side, build.revision) if side.lock else self.builds.declared(build)
        packages = self.builds.packages(declared)
        build = replace(build, packages=packages)
        build = on_torch(build, torch or self.builds.torch_for(packages))
        self._tell(side.lock or build.name, declared, build)
        return build

    def _held(self, spec: str) -> Build:
        torch = self._context.runnable(self._context.catalog.resolve(spec))
        if torch.unavailable:
            raise UsageError(f"torch {spec} cannot be used: {torch.unavailable}")
        return torch

    def _read(self, side: Side, revision: Revision | None) -> LockReader:
        path = Path(os.path.abspath(os.path.expanduser(side.lock or "")))
        files, repro = self.builds.files(revision), self._repro
        # A copy that was saved elsewhere still means the project's folders.
        homes = (path.parent, repro.workdir.resolve(), repro.checkout or path.parent)
        home = next((h for h in homes if any((h / name).exists() for name in PACKAGING)), homes[1])

        def read(file: Path) -> bytes | None:
            return (
                files.read(file) if file.name in PACKAGING and file != path else self._content(file)
            )

        reader = LockReader(read, self._python, home)
        reader.file(path)
        return reader

    def _lock(self, side: Side, revision: Revision | None) -> Declared:
        reader = self._read(side, revision)
        declared = reader.declared
        for name, pin in list(declared.pins.items()):
            if own := self._as_own_commit(pin):
                declared.folders[self.checkout.top / (own[2] or "")] = ()
                del declared.pins[name]
        if not (declared.pins or declared.requires or declared.folders):
            raise UsageError(messages.empty_lock(side.lock or "", declared.unmet))
        dependencies = partial(self._context.prober.dependencies, self._repro)
        return self.builds.files(revision).completed(reader, dependencies)

    # What cannot be honoured

    def _unmet(self, ends: Sequence[Build]) -> list[Unmet]:
        """A pin that cannot be had gives way to the other side's, so that it is no difference."""
        ask = partial(self._context.prober.unmet, self._repro)
        found = [(end, each) for end in ends if not end.interpreter for each in ask(end)]
        lacking = {each.line for _, each in found}
        pins = (pin for end in ends if end.packages for pin in end.packages.pins)
        others = {name_of(pin): pin for pin in pins if pin not in lacking}
        for at, (end, each) in enumerate(list(found)):
            if each.line and not each.instead and (other := others.get(name_of(each.line))):
                found[at] = end, each._replace(instead=other)
        unmet = [each for _, each in found]
        if any(each.instead for each in unmet) and all(each.line for each in unmet):
            found += [(end, each) for end in ends for each in ask(self._without(end, unmet))]
        for end, each in found:
            told = messages.not_honoured if each.line else messages.pins_conflict
            self._note(told(end.name, each))
        return [each for _, each in found]

    def _without(self, end: Build, unmet: Sequence[Unmet]) -> Build:
        """The end with these lines replaced, as they will be in every revision between the ends."""
        assert end.packages
        instead = {each.line: each.instead for each in unmet if each.line}
        revision = end.revision and replace(end.revision, instead=tuple(sorted(instead.items())))
        is_forced = any(not each.line for each in unmet)
        packages = replace(with_others(end.packages, instead), is_forced=is_forced)
        return self.builds.with_install(replace(end, revision=revision, packages=packages))

    def _tell(self, name: str, declared: Declared, build: Build) -> None:
        packages, torch = build.packages or Packages(), build.torch
        self._context.progress.say(messages.took_side(name, packages, torch, declared.has_hashes))
        if build.interpreter:
            self._note(messages.INTERPRETER_KEEPS_ITS_PACKAGES)
            return
        odd = (Unmet(url, messages.IS_NO_INDEX) for url in declared.indexes if not urls.is_url(url))
        for each in (*declared.unmet, *odd):
            self._note(messages.not_honoured(name, each))
        pin = lockfile.pins("\n".join(packages.pins)).get("torch")
        if pin and not _is_honoured(pin, torch):
            self._note(
                messages.another_torch(name, pin, torch, of_another_torch(packages.pins, torch))
            )

    def _note(self, text: str) -> None:
        if text not in self.notes:
            self.notes += (text,)
            self._context.progress.say(text)


def _is_honoured(pin: str, torch: Build) -> bool:
    """Whether the build is what a lock's line for torch asks for, which may name no variant."""
    version, url = lockfile.versions(pin)["torch"], pin.partition(" @ ")[2]
    if url and not local_wheel(pin):
        own = torch.wheel and torch.wheel.url
        return unquote(urls.file_url(url).partition("#")[0]) == unquote(own or "")
    public = replace(torch, wheel=None, version=public_version(torch.version))
    return is_torch_of(version, torch) or is_torch_of(version, public)


def _content(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return None
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}.") from None


def _named_apart(sides: Sequence[Side], *ends: Build) -> list[Build]:
    """One commit or lock on both sides, each with what is its own."""
    pairs = zip(sides, ends, strict=True)
    locks_differ = sides[0].lock != sides[1].lock
    marks = ((side.lock if locks_differ else None) or end.torch.label for side, end in pairs)
    return [replace(end, label=f"{end.label}+{m}") for end, m in zip(ends, marks, strict=True)]


# A repro that a side lacks


def laid_over(
    checkout: Checkout, jobs: Sequence[Job], commits: Sequence[str | None]
) -> tuple[tuple[str, Entry], ...]:
    """Today's version of each file that the jobs name and a side lacks, with its new helpers."""
    trees = []
    for sha in filter(None, commits):
        with suppress(UntestableError):  # which is told when the side is made
            trees.append(checkout.revision(Revision(sha), sha, {}).tree)
    today = checkout.snapshot().files

    def is_new(path: Path, test: str = "") -> bool:
        name = os.path.relpath(path, checkout.top)
        texts = (checkout.read(tree, name) for tree in trees)
        word = re.compile(rb"\b%s\b" % re.escape(os.fsencode(test)) if test else b"")
        is_lacking = any(text is None or not word.search(text) for text in texts)
        return path.is_relative_to(checkout.top) and (is_lacking or name not in today)

    named = (each for job in jobs for each in _named_files(job))
    new = {path for path, test in named if is_new(path, test)}
    for entry in [path for path in new if path.suffix == ".py"]:
        beside = (path for path in with_imports([entry], []) if path.parent == entry.parent)
        above = (up / "conftest.py" for up in entry.parents)
        new.update(path for path in (*beside, *filter(os.path.isfile, above)) if is_new(path))
    names = sorted(os.path.relpath(path, checkout.top) for path in new)
    return tuple((name, checkout.entry_of(name)) for name in names)


def _named_files(job: Job) -> Iterator[tuple[Path, str]]:
    """The programs and files of tests that it names, each with the name of any test in it."""
    repro, workdir = job.repro, job.repro.workdir.resolve()
    if repro.script:
        yield repro.script.parent.resolve() / repro.script.name, ""
        return
    call = python_call(job.commands)
    if call and call.kind == "module" and not call.is_pytest:
        yield from ((path, "") for path in entry_files(call, workdir, ())[-1:])
    for word in (*job.tests, *(word for words in job.commands for word in words)):
        file, _, test = word.partition("::")
        path = Path(os.path.normpath(workdir / file))
        if os.path.isfile(path) and (path.suffix in (".py", ".sh") or os.access(path, os.X_OK)):
            yield path, re.split(r"[\[*]", test)[0].rpartition("::")[2]
