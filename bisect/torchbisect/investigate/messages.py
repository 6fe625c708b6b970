"""All that an investigation says: its stops, its notes, its progress and the labels of its trials.

Nothing else words these, and nothing reads them. A decision reads a stop's code.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from torchbisect.model.builds import Build, Packages
from torchbisect.model.plans import Job
from torchbisect.model.records import (
    Cell,
    Finding,
    MetricStep,
    Outcome,
    PackageChanges,
    Reduced,
    Signature,
    Stop,
    cell_text,
)
from torchbisect.model.text import headline
from torchbisect.model.words import count, short
from torchbisect_workers.redact import redact

if TYPE_CHECKING:
    from torchbisect.git.commits import Commit
    from torchbisect.model.protocols import Unmet
    from torchbisect.tensors.comparison import Comparison

MOST_OFFERED = 3  # releases


def _builds(number: int) -> str:
    return "build" if number == 1 else f"{number} builds"


def _titled(commit: "Commit") -> str:
    return f"{commit.sha[:12]} ({commit.subject})"


def _shas(commits: Iterable["Commit"]) -> str:
    return " and ".join(commit.sha[:12] for commit in commits)


# Budgets and errors

OUT_OF_TIME = Stop("budget", "the time budget ran out")
CUT_SHORT_BY_BUDGET = Stop("budget", "the time budget ran out; `bisect resume` goes on from here")
RESUME_MAY_FIND_MORE = "The time budget ran out, so `bisect resume` may find more."
NO_OTHER_EVIDENCE = Stop("no_evidence", "no other build gave evidence")


def out_of_probes(most: int) -> Stop:
    return Stop("max_probes", f"{most} probes were not enough; --max-probes allows more")


def so_far_between(stop: Stop, before: str, after: str) -> Stop:
    seems = f"so far the change seems to lie between {before} and {after}"
    return Stop(stop.code, f"{stop.text}; {seems}")


def at_depth(depth: str | None) -> Stop:
    return Stop("depth", f"--depth is {depth}")


def errors(label: str, reason: str) -> Stop:
    return Stop("errors", f"errors prevented an answer: {label}: {reason}")


def untestable(label: str) -> str:
    return f"{label} cannot be tested"


def skipped(label: str, reason: str) -> Stop:
    return Stop("no_evidence", f"{untestable(label)}: {reason or 'exit 125'}")


def beyond(builds: Sequence[Build]) -> str:
    labels = ", ".join(build.label for build in builds)
    return f"{labels} could not be tested: {builds[0].unavailable}."


# What an issue's text says


def took_end(name: str, build: Build) -> str:
    return f"took     --{name} {build.label}"


def took_error(error: Signature) -> str:
    return f"took     the error {headline(error)}"


def left_out_end(name: str, spec: str) -> str:
    return f"left out --{name} {spec}, which cannot be had here"


def wrong_ends(ends: Mapping[str, str | None]) -> str:
    flags = " ".join(f"--{name} {label}" for name, label in ends.items())
    return f"the runs do not bear out the issue's {flags}: searching on"


def not_the_issues_error(label: str, error: Signature) -> str:
    return f"{label} does not show the issue's own error, {headline(error)}"


def searching_instead(reason: str) -> str:
    return f"{reason}; searching for what it shows instead"


# Runs that are not trusted

COLD_ONLY = "Warm and cold launches disagreed, so the search was run again with cold ones only."
ALONE_ONLY = "A timeout went away when the probe ran alone, so only probes run alone counted."
STALE = "the stored outcomes do not repeat: searching again without them"
FAILED_AFTER_OTHERS = "it failed only after other probes had run"
MAY_DEPEND = "Its probes may depend on each other"


def confirming(probes: int) -> str:
    return f"confirming the stored answer with {count(probes, 'probe')}"


def only_ends_ran_again(inside: int) -> str:
    return (
        f"Only the ends ran again. What is said of {count(inside, 'build')} between them is"
        " from earlier commands; --rerun runs those too."
    )


def passed_and_failed(build: Build) -> str:
    return f"{build.name} has both passed and failed"


def changed_after(build: Build, other: Build) -> str:
    return f"{build.name} gave another result once {other.name} had run"


def never_changed_back(name: str) -> str:
    return f"{name} changed its verdict, and never changed back"


def state_outside(evidence: str, outcomes: Sequence[Outcome]) -> str:
    """What these runs were seen to share outside the working folder, and what to do about it."""
    seen = "The repro may keep state outside its working folder"
    if read := next((o.read_outside for o in outcomes if o.read_outside), None):
        seen = f"The repro read {read}, which an earlier probe had written"
    elif left := next((o.left_outside for o in outcomes if o.left_outside), None):
        seen = f"The repro writes {left}, which later probes find there"
    return (
        f"{evidence}. {seen}. Have it write in its working folder or under BISECT_OUT, or download"
        " in `setup`, and remove what it left"
    )


def lengthened(given: float, used: float) -> str:
    return (
        f"Passing runs ended near the limit of {given:g} s, so a run had {used:g} s before it"
        " counted as a hang."
    )


def slowdown(seconds: Mapping[str, float], slow: str, quick: str) -> str:
    return (
        f"There is a slowdown: {slow} passes in {seconds[slow]:.3g} s, and {quick} in"
        f" {seconds[quick]:.3g} s. `--metric seconds` searches for it."
    )


# The first runs

LACKS_A_GPU = "It says that it lacks a GPU, so it may pass without reaching its bug."


def may_not_reach_bug(why: str) -> str:
    return f"It may never reach its bug: {why}."


def bad_end_passed(label: str, later: Sequence[str]) -> str:
    looking = f"--bad {label} passes: looking for a flaky, printed or earlier failure"
    return f"{looking}. {if_the_bug_is_newer(label, later)}" if later else looking


def if_the_bug_is_newer(label: str, later: Sequence[str]) -> str:
    names = ", ".join(later[:MOST_OFFERED])
    if len(later) > MOST_OFFERED:
        names += f" to {later[-1]}"
    return f"If the bug is newer than {label}, the next releases are {names}"


# Locating a failure

LOOKING_INSIDE = "the ends show no change to search for: looking inside"
MAY_BE_HIDDEN = "The later failure may be older than this change, and hidden by the earlier one."
EVERY_RUN_PASSED = "Every run passed."
NAMED_FAILURE_UNSEEN = "No build showed the failure that was named."
NOT_TWO_BUILDS = Stop("no_evidence", "there are not two builds to compare")


def searching_for(signature: Signature, job: Job, *, is_fix: bool) -> str:
    where = "".join(f" in {each}" for each in (cell_text(job.cell), job.test) if each)
    return f"searching{where} for the {'fix' if is_fix else 'start'} of {headline(signature)}"


def long_look(builds: int) -> str:
    return (
        f"looking at up to {builds} more builds, each of which may need an install."
        " A closer --good and --bad make that quicker; Ctrl-C loses no result"
    )


def gap(before: str, after: str, between: int, *, erred: bool, ran: bool) -> Stop:
    remedy = "a repro that runs there would settle it"
    if erred:
        remedy = "mend the error there and run this again"
    elif not ran:
        remedy = "a build of it that runs on this machine would settle it"
    silent = f"the {_builds(between)} between {short(before)} and {short(after)} gave no evidence"
    return Stop("no_evidence", f"{silent}; {remedy}")


def fails_everywhere(tested: int, untested: int) -> Stop:
    return _unchanged("fails", tested, untested)


def never_fails(tested: int, untested: int, *, passes: bool) -> Stop:
    return _unchanged("passes" if passes else "fails only in other ways", tested, untested)


def _unchanged(verb: str, tested: int, untested: int) -> Stop:
    rest = f"; {untested} more gave no evidence or went untried" if untested else ""
    return Stop("answered", f"it {verb} on the {_builds(tested)} tested{rest}")


def good_builds_fail(fails: int, runs: int) -> str:
    return f"Good builds fail in the same way too, in {fails} of {runs} runs."


def other_rank_fails(signature: Signature) -> str:
    return f"Another rank fails on both builds, with {headline(signature)}."


def showed_instead(labels: Iterable[str], signature: Signature) -> str:
    return f"Instead, {', '.join(labels)} showed {headline(signature)}"


def why_no_evidence(outcome: Outcome) -> str:
    """Its other failure, or the reason of its skip or error."""
    return headline(outcome.signatures[0]) if outcome.signatures else outcome.reason


def gave_no_evidence(label: str, unavailable: str | None, outcomes: Iterable[Outcome]) -> str:
    return f"{label} gave no evidence ({unavailable or _first_reason(outcomes)})"


def _first_reason(outcomes: Iterable[Outcome]) -> str:
    return next(filter(None, map(why_no_evidence, outcomes)), "no reason given")


def bad_end_passes(label: str) -> Stop:
    return Stop("no_evidence", f"{label} does not show the failure")


def good_end_fails(label: str) -> Stop:
    return Stop("no_evidence", f"{label} shows the failure too")


def none_fails(why: str) -> Stop:
    return Stop("no_evidence", f"no build that could be tested shows the failure: {why}")


def none_passes(why: str) -> Stop:
    return Stop("no_evidence", f"no build that could be tested is free of the failure: {why}")


# Locating a step in a metric


def metric_never_printed(name: str, label: str, near: Sequence[str]) -> str:
    return (
        f"--metric {name}: the repro passed on {label} without printing it. Print `{name}=NUMBER`,"
        f" give a regex under `metrics` in the config, or try {', '.join(near)}"
    )


def not_printed(name: str) -> str:
    return f"{name} was not printed"


def exact_but_noisy(name: str) -> str:
    return f"{name} differs between runs of one build, so only a drift beyond that noise counted."


def largest_step(name: str, steps: int) -> str:
    return f"{name} moves in {steps} steps here, and this is the largest"


def drift(name: str) -> Stop:
    return Stop("no_evidence", f"{name} moves over this range, but in no step that stands out")


def no_such_step(name: str) -> Stop:
    return Stop("no_evidence", f"{name} takes no such step in these builds")


def too_few_readings(name: str) -> Stop:
    return Stop("no_evidence", f"{name} could be read on too few builds")


def unsteady(name: str, label: str) -> Stop:
    differs = f"{name} differs between runs on {label}"
    return Stop("no_evidence", f"{differs}, so builds cannot be compared by it")


def no_step(step: MetricStep, builds: int) -> Stop:
    if step.noise:
        verdict = "the difference is within the noise"
    elif step.before == step.after:
        verdict = "it did not change"
    else:
        verdict = "the difference is within `rtol`"
    return Stop("answered", f"{step.name} was measured on {builds} builds, and {verdict}")


# Locating printed text, and tests


def prints_differently(old: str, new: str) -> str:
    return f"{old} and {new} both pass, but print different things"


def only_rounding(old: str, new: str, old_line: str, new_line: str) -> str:
    return (
        f"Only rounding differs: {old} prints `{old_line.strip()}`, and {new}"
        f" `{new_line.strip()}`. --expect searches for that."
    )


def not_repeated(label: str) -> str:
    return (
        f"{label} was not repeated enough to rule out a flaky failure as well;"
        " --expect searches for one"
    )


def prints_too_much(label: str, why: str) -> Stop:
    return Stop("errors", f"{label} passes, but {why}. Print less")


def needs_other_tests(test: str) -> str:
    return f"{test} does not do by itself what it does after other tests, so the whole suite ran."


def unsearched_tests(tests: int) -> Stop:
    changed = f"{count(tests, 'more test')} changed, and were not searched"
    return Stop("max_probes", f"{changed}; --test picks one")


# Trials

NO_OVERLAY_ON_INTERPRETER = "an interpreter cannot be overlaid"
DOES_NOT_IMPORT = "torch does not import"


def with_(base: Build, what: str, donor: str = "") -> str:
    return f"{base.name} with {what} of {donor}" if donor else f"{base.name} with {what}"


def without(base: Build, what: str) -> str:
    return f"{base.name} without {what}"


def some_commits(first: str, number: int) -> str:
    return first[:12] if number == 1 else f"{number} commits"


def with_pins(base: Build, pins: Sequence[str]) -> str:
    more = f" and {len(pins) - 2} more" if len(pins) > 2 else ""
    return with_(base, ", ".join(pins[:2]) + more)


def with_the_lines(base: Build, *, undone: bool = True) -> str:
    return with_(base, "the lines undone" if undone else "the lines added")


# Variants


def trying_variant(build: Build) -> str:
    return f"the ends differ in their variant too: trying {build.spec}"


def follows_variant(build: Build, old: str, new: str) -> Stop:
    follows = f"on {build.name} the change follows the variant, {old} to {new}"
    return Stop("not_torch", f"{follows}; `--variant {new}` searches its versions alone")


def variant_may_matter(old: str, new: str) -> str:
    return f"the variant changes too, from {old} to {new}, and no build has shown which matters"


# Nightlies

NO_NIGHTLY = Stop("no_evidence", "there is no nightly between the two")


def nightlies_between(number: int, before: Build, after: Build) -> str:
    return f"{count(number, 'nightly date')} between {before.name} and {after.name}"


def narrowed_from(before: Build, after: Build) -> str:
    return f"narrowed from {before.name} to {after.name}"


def nightlies_unavailable(error: Exception) -> Stop:
    first, space, rest = str(error).rstrip(".").partition(" ")
    clause = f"{first.lower() if first in ('The', 'There') else first}{space}{rest}"
    return Stop("unavailable", f"nightlies were not searched: {clause}")


def nightlies_located_nothing(why: Stop) -> Stop:
    return why.after("the nightlies located nothing", ": ")


def no_nightly_told(number: int) -> Stop:
    dates = count(number, "nightly date")
    return Stop("no_evidence", f"none of the {dates} between them gave evidence")


def unlike_its_branch_point(release: Build, nightly: Build) -> Stop:
    return Stop(
        "no_evidence",
        f"{release.label} behaves unlike {nightly.label}, next to its branch point, so the change"
        " lies on its release branch or in how it was built",
    )


# Other packages

NO_CROSSING_ON_INTERPRETER = "an interpreter is used as it is, so its packages cannot be crossed"
SAME_COMMIT = Stop("answered", "both releases are the same commit")


def _moves(changes: PackageChanges) -> str:
    return ", ".join(
        f"{name} {old or 'absent'} to {new or 'absent'}" for name, (old, new) in changes.items()
    )


def crossing_packages(names: Sequence[str]) -> str:
    return f"crossing torch with {', '.join(names)}, which changed too"


def swapping_changes_nothing(names: Sequence[str]) -> str:
    return f"swapping the versions of {', '.join(names)} does not change the result"


def crossing_told_nothing(names: Sequence[str]) -> str:
    return f"crossing torch with {', '.join(names)} gave no evidence"


def packages_unconfirmed(names: Sequence[str]) -> str:
    return f"a cold launch did not confirm that the change follows {', '.join(names)}"


def needs_both(changes: PackageChanges) -> str:
    return f"the change needs both the newer torch and {_moves(changes)}"


def follows_packages(changes: PackageChanges, torch: Build) -> Stop:
    hint = f"`--package {next(iter(changes))} --torch {torch.name}` searches its releases"
    return Stop("not_torch", f"the change follows {_moves(changes)}, not torch; {hint}")


def followed_packages_earlier(changes: PackageChanges, far: Build) -> str:
    moves = _moves(changes)
    return f"the same change followed {moves} earlier, but that does not explain {far.name}"


def no_package_repo(package: str) -> Stop:
    hint = f"`--package-repo` would search the commits of {package} between the two"
    return Stop("unavailable", hint)


def no_tag(repository: str, package: str, build: Build) -> Stop:
    return Stop("unavailable", f"{repository} has no tag for {package} {build.label}")


# Revisions and locks as sides

WORKING_TREE, AS_IT_WAS, ITS_PARENT = "working-tree", "then", "its parent"
THE_LOCK_THEN, THE_LOCK_NOW = "the lock then", "the lock now"
ONE_LOCK = "a lock is compared with another, or with a revision. Give both --good and --bad."
NO_LOCK_ON_INTERPRETER = (
    "an interpreter is used as it is, so a lock cannot be installed in it. Give a version of torch"
    " or a wheel's path, or leave that to the lock."
)
INTERPRETER_KEEPS_ITS_PACKAGES = (
    "an interpreter is used as it is, so the revisions' requirements were not installed"
)


def same_sides(are_locks: bool) -> str:
    if are_locks:
        return "--good and --bad ask for the same packages. Give two locks that differ."
    return "--good and --bad are the same revision. Give two that differ."


def no_such_revision(spec: str, repository: str, is_shallow: bool) -> str:
    advice = "`git log` lists its commits, and a date is written YYYY-MM-DD"
    if is_shallow:
        advice = "It is a shallow clone: run `git fetch --unshallow` there"
    return f"{repository} has no commit for rev:{spec}. {advice}."


def no_such_torch(requirement: str, why: str) -> str:
    return f"{requirement} cannot be had: {why}. Give --python, or hold torch with --torch."


def empty_lock(path: str, unmet: Sequence["Unmet"]) -> str:
    first = "".join(f" Its first line is {each.line[:80]!r}." for each in unmet[:1])
    return f"{path} names no package to install.{first} Give the output of `pip freeze`, or a lock."


def took_side(name: str, packages: Packages, torch: Build, has_hashes: bool) -> str:
    lines = (
        f"{count(len(packages.pins), 'pin')}, {count(len(packages.requires), 'open requirement')}"
    )
    hashes = "; hashes are not checked" if has_hashes else ""
    return f"took     {name}: {lines}, torch {torch.name}{hashes}"


IS_NO_INDEX = "an index must be an http(s) URL with no query"


def not_honoured(side: str, unmet: "Unmet") -> str:
    fate = f"{unmet.instead} took its place" if unmet.instead else "it was left out"
    return f"{side}: `{redact(unmet.line)[:200]}` cannot be honoured, as {unmet.why}; {fate}"


def pins_conflict(side: str, unmet: "Unmet") -> str:
    return f"{side}: its pins were installed as they are, though {unmet.why}"


def another_torch(side: str, pin: str, torch: Build, freed: Sequence[str]) -> str:
    names = [each.partition("==")[0].partition(" @ ")[0] for each in freed]
    more = f", which has the last word on {', '.join(names)}" if names else ""
    return f"{side}: in place of `{pin}` it ran with torch {torch.spec}{more}"


def laid_over(names: Sequence[str]) -> str:
    return f"today's {', '.join(names)} was laid over every revision, as not all of them have it"


def left_empty(submodules: Sequence[str]) -> str:
    return f"never cloned here, and so left empty: the submodule {', '.join(submodules)}"


def as_of(day: str) -> str:
    return f"as-of-{day}"


def took_packages_of(day: str) -> str:
    return f"the good revision fails with today's packages, so it also ran with those of {day}"


# The project's commits

CROSSING_FILES_AND_PACKAGES = "the commit changes packages too: crossing its files with them"
FILES_AND_PACKAGES_DO_NOT_MIX = (
    "the commit changes files and packages, and neither runs without the other"
)
NOT_IN_CONTENT = Stop("no_evidence", "it does not follow the content of its files")


def commits_do_not_run(commits: int) -> Stop:
    remain = f"{may_be_the_cause(commits, ())}: the repro gives no evidence between them"
    return Stop("no_evidence", f"{remain}, and none is proven alone")


def inside_merge(sha: str, commits: int) -> str:
    return f"{sha[:12]} is a merge: searching the {count(commits, 'commit')} of its branch"


def branch_up_to(sha: str) -> str:
    return f"the branch up to {sha[:12]}"


def merged_by(sha: str, merge: "Commit") -> str:
    return f"{sha[:12]} came with the merge {_titled(merge)}"


def revert(shas: Sequence[str], kept: Sequence[str], *, has_merge: bool, with_stash: bool) -> str:
    steps = ["git stash"] if with_stash else []
    if shas:
        parent = "-m 1 " if has_merge else ""
        steps.append(f"git revert {parent}{' '.join(sha[:12] for sha in shas)}")
    clashes = f", keeping the newer {', '.join(kept)}" if kept else ""
    return " && ".join(steps) + clashes


def packages_break_it_too(old: Build) -> str:
    return f"{old.name} fails with the newer packages too, but the older ones mend nothing now"


def packages_not_tried_on(far: Build) -> str:
    return f"the packages were searched on the good revision, as {far.name} needs the newer ones"


# Two locks

SAME_PACKAGES = Stop("no_evidence", "the two sides have the same packages")
NOT_IN_PACKAGES_PYTHON = (
    "undoing all its Python does not give the old result, so no lines are named"
)


def differ_in_folders(folders: Sequence[str]) -> Stop:
    return Stop("no_evidence", f"it follows the local project in {', '.join(folders)}, not a pin")


def packages_differ(number: int, old: Build, new: Build) -> str:
    return f"{count(number, 'package')} moved from {old.name} to {new.name}"


def mix(old: Build, new: Build, moved: Sequence[str], kept: Sequence[str]) -> str:
    base, age, names = (old, "newer", moved) if len(moved) <= len(kept) else (new, "older", kept)
    more = f" and {len(names) - 2} more" if len(names) > 2 else ""
    return with_(base, f"the {age} {', '.join(names[:2])}{more}") if names else base.name


def version_label(version: str | None) -> str:
    """A pin by URL has that for a version, and often a commit at its end."""
    return (version or "absent").partition("#")[0].rpartition("@")[2]


def moving_back_told_nothing(names: Sequence[str], back: Build, ran: Iterable[Outcome]) -> str:
    moving = f"moving {', '.join(names)} back is not enough"
    return f"{moving}: {back.name} shows {_first_reason(ran)}"


def releases_between(name: str, number: int, old: str, new: str) -> str:
    return f"{count(number, 'release')} of {name} between {old} and {new}"


def is_first_bad_release(name: str) -> Stop:
    hint = f"`--package {name} --package-repo PATH` searches its commits"
    return Stop("answered", f"no release with a wheel lies between the two; {hint}")


def handed_on_too_often(name: str) -> Stop:
    return Stop(
        "unavailable",
        f"each release brought another package along, so those of {name} were not searched",
    )


def has_no_releases_between(name: str, old: str | None, new: str | None) -> Stop:
    if old and new:
        return is_first_bad_release(name)
    return Stop("answered", f"{name} is {'removed' if old else 'added'}, which is all it takes")


def releases_unavailable(name: str, error: Exception) -> Stop:
    return Stop("unavailable", f"the releases of {name} were not searched: {error}")


# Commits: why these are the suspects

OVERLAYS_TOLD_NOTHING = "overlays gave no evidence"
FOLLOWS_BINARIES = "the change follows the binaries"
BAND_TOLD_NOTHING = "the commits between the candidates gave no evidence"
LATER_MAY_MATTER = "a later commit may matter too"
NO_COMMIT_CHANGES_WHEEL = Stop(
    "not_torch",
    "no commit between them can change the wheel, so they differ in how they were built",
)


def commits_unavailable(error: Exception) -> Stop:
    return Stop("unavailable", f"commits were not searched: {error}")


def has_own_commits(build: Build, commits: int, place: str) -> str:
    return (
        f"{build.name} has {count(commits, 'commit')} of its own since it left main at"
        f" {place[:12]}, so it may behave unlike that commit"
    )


def crossing_python(before: Build, after: Build) -> str:
    return f"crossing the Python and the binaries of {before.name} and {after.name}"


def no_native_commit(before: Build, after: Build) -> Stop:
    return Stop(
        "not_torch",
        f"the change follows the binaries, yet no commit from {before.name} to {after.name} touches"
        " native code, so the two differ in how they were built or in another package",
    )


def binaries_matter_too(sha: str, far: Build) -> str:
    return (
        f"undoing the Python of {sha[:12]} on {far.name} restores the old result, but the binaries"
        " matter too"
    )


def cannot_be_undone_alone(sha: str) -> str:
    return f"overlays point at {sha[:12]}, which cannot be undone alone"


# Commits: what would settle it


def to_search(candidates: int) -> str:
    return f"to search {count(candidates, 'candidate commit')}"


def may_be_the_cause(commits: int, packages: Sequence[str]) -> str:
    rivals = f", or else {', '.join(packages)}, which changed too" if packages else ""
    return f"{count(commits, 'commit')} may be the cause{rivals}"


def builds_would_settle(remain: str, builds: int) -> Stop:
    about = count(builds, "source build")
    return Stop("needs_build", f"{remain}; `--from-source always` settles it with about {about}")


def scripts_would_settle(remain: str) -> Stop:
    scripts = "a --source-command that runs the release's build scripts would settle it"
    return Stop("needs_build", f"{remain}; {scripts}")


def between_do_not_build(remain: str) -> Stop:
    remedy = "A --source-command that gets past that would settle it"
    return Stop("no_evidence", f"{remain}: those between them do not build or run. {remedy}")


def run_each_by_hand(remain: str) -> Stop:
    return Stop("no_evidence", f"{remain}; run the repro on each by hand")


def build_told_nothing(sha: str, unavailable: str | None) -> Stop:
    return Stop("no_evidence", unavailable or f"a build of {sha[:12]} gave no evidence")


def unlike_published_wheel(sha: str) -> Stop:
    return Stop(
        "no_evidence",
        f"a source build of {sha[:12]} behaves unlike the published wheel, so these builds are no"
        " evidence; give --source-command the published wheel's build flags",
    )


def may_be_mended(sha: str) -> Stop:
    unsure = "its undo gave no evidence, and it may have been mended since"
    return Stop("no_evidence", f"it begins at {sha[:12]}, but {unsure}")


# Commits: the culprit


def proven_by_undo(far: Build, rewrites: Sequence["Commit"]) -> Stop:
    why = f"undoing it alone on {far.name} restores the old result"
    if rewrites:
        why += f", once the changes of {_shas(rewrites)} to its lines are undone too"
    return Stop("answered", why)


def proven_against_parent(far: Build) -> Stop:
    return Stop("answered", f"it is proven against its parent, and {far.name} still has its change")


def only_on_older_branch(commit: "Commit", before: Build, after: Build) -> Stop:
    return Stop(
        "answered",
        f"{before.name} differs from {after.name} by {_titled(commit)}, which only the branch of"
        f" {before.name} has; no commit of main between them is to blame",
    )


def several_causes(far: Build, commits: Sequence["Commit"]) -> Stop:
    return Stop(
        "answered",
        f"there is more than one cause: {far.name} gives the old result only once"
        f" {_shas(commits)} are undone together",
    )


def only_python_undone(sha: str) -> str:
    return f"only the Python of {sha[:12]} was undone, not its native code"


def is_revert(sha: str, of: str) -> str:
    return f"{sha[:12]} is a revert of {of[:12]}"


def is_cherry_pick(sha: str, of: str) -> str:
    return f"{sha[:12]} is a cherry-pick of {of[:12]}"


def was_reverted(sha: str, by: str) -> str:
    return f"{sha[:12]} was reverted on main by {by[:12]}"


def landed_again(pr: int, sha: str) -> str:
    return f"PR {pr} landed on main again as {sha[:12]}"


def reverts_unknown(error: Exception) -> str:
    return f"later commits could not be searched for a revert: {error}"


def showed_earlier(start: str, until: str) -> str:
    return f"the same change showed earlier, from {start} until {until}"


def set_aside(commit: "Commit", until: str | None) -> str:
    if until:
        return showed_earlier(_titled(commit), until[:12])
    return f"the search also led to {_titled(commit)}, but undoing that alone mends nothing"


def widened(first: str, last: str) -> str:
    return (
        f"commits were searched up to {short(last)}, which shows the same change: what began it in"
        f" {short(first)} may have given way to a later cause"
    )


# Files

TOO_FAR_TO_MIX = Stop(
    "depth", "the wheels are too far apart to mix their files (`--depth file` tries anyway)"
)
NO_MIXING_INTERPRETERS = Stop(
    "no_evidence", "an interpreter is used as it is, so the files of the two cannot be mixed"
)
SAME_PYTHON = Stop(
    "needs_build", "the two wheels have the same Python files, so the change is not in those"
)
NEEDS_BINARIES = Stop(
    "needs_build", "the change does not follow the Python files, so it needs the binaries"
)
FILES_UNCONFIRMED = Stop(
    "no_evidence", "a cold launch did not confirm the files that seemed to flip the result"
)
HUNKS_UNCONFIRMED = Stop(
    "no_evidence", "a cold launch did not confirm the cut diff, so the files' whole diff is shown"
)
HUNKS_TIME_SPENT = Stop("depth", "fewer hunks may do; `--depth line` searches on without a limit")
HUNKS_ARE_LEAST = Stop("answered", "these hunks flip the result, and none of them can be left out")


def files_changed(files: int, before: Build, after: Build) -> str:
    return f"{count(files, 'Python file')} changed from {before.name} to {after.name}"


def follows_files(paths: Sequence[str], hunks: int) -> str:
    return f"the result follows {', '.join(paths)} ({count(hunks, 'hunk')})"


def only_with_binaries_of(build: Build) -> str:
    return f"these files matter only with the binaries of {build.name}"


def files_not_tried_on(tried: Build, far: Build) -> str:
    return f"these files were tried on {tried.name}, and not on {far.name}"


def do_not_mix(before: Build, after: Build) -> Stop:
    return Stop(
        "no_evidence",
        f"the Python of {before.name} and of {after.name} does not import or run on the other's"
        " binaries, so their files cannot be mixed",
    )


def fewer_may_do(items: str) -> Stop:
    return Stop("max_probes", f"the probes ran out; fewer {items} may be enough to flip the result")


# Lines: stops

LINES_PROVEN = Stop("answered", "the lines are proven")
LINES_TIME_SPENT = Stop(
    "depth", "the time for lines is spent; add `--depth line` to go on from here"
)
NO_SMALLER_EDIT = Stop("no_evidence", "no smaller edit flips the result")
NO_PYTHON_TO_UNDO = Stop("no_evidence", "the commit has no Python that can be undone")
NO_EDITING_INTERPRETERS = Stop(
    "no_evidence", "an interpreter is used as it is, so neither can be edited"
)
GIVE_ITS_WHEEL = Stop(
    "no_evidence", "an interpreter is used as it is; give its wheel to have these lines undone"
)


def not_recorded(build: Build) -> Stop:
    return Stop("no_evidence", f"what the repro runs on {build.name} could not be recorded")


def python_does_not_explain(build: Build) -> Stop:
    return Stop("no_evidence", f"its Python alone does not explain {build.name}")


def proven_but(stop: Stop) -> Stop:
    return Stop("answered", f"the commit is proven, but {stop.text}")


def probably_native(tried: int, files_left_out: int) -> Stop:
    found = "no changed Python ran"
    if tried:
        found = f"undoing the {count(tried, 'Python difference')} that ran changes nothing"
    if not files_left_out:
        return Stop("needs_build", f"{found}, so the change is probably native")
    rest = f"in what the imports run or read, which differs in {count(files_left_out, 'file')}"
    left = f"the change is native, or else {rest}"
    return Stop("needs_build", f"{found}, so {left}" if tried else left)


def native_or_untried(untried: int, ran: int) -> Stop:
    found = f"{untried} of the {ran} Python differences that ran cannot be undone cleanly"
    return Stop("needs_build", f"the change is native, or else in Python, where {found}")


def with_way_to_commit(stop: Stop) -> Stop:
    """The stop of lines that were searched without a repository, and the next step."""
    steps = {
        "answered": "`--torch-repo` with a clone of PyTorch names their commit",
        "needs_build": "`--torch-repo` with `--from-source always` finds its commit",
    }
    return Stop(stop.code, f"{stop.text}; {steps[stop.code]}") if stop.code in steps else stop


def no_writer_proven(commits: int) -> Stop:
    remain = f"{count(commits, 'commit')} changed these lines, and none is proven alone"
    return Stop("no_evidence", f"{remain}; the diff is a start for a revert")


# Lines: why a place is only a suspect

NOT_CONFIRMED_COLD = "that was not confirmed cold"
NOT_CONFIRMED = "further runs did not confirm it"
NO_UNDO_ON_INTERPRETER = "it cannot be undone on an interpreter"
EDIT_NOT_RECORDED = "what it ran could not be recorded"
COMMIT_IS_CLEARED = "undoing it restores the old result, but its commit is cleared"


def does_not_mend(build: Build) -> str:
    return f"the same change does not mend {build.name}"


def unproven_lead(base: Build, doubt: str, *, undone: bool) -> str:
    verb = "undoing it on" if undone else "adding it to"
    return f"{verb} {base.name} changes the result, but {doubt}"


def fate(avoided: str | None, *, breaks: bool) -> str:
    if avoided:
        return f"; undoing it changes the result, but {avoided}"
    return "; undoing it alone breaks the run" if breaks else ""


# Lines: notes

CUTTING_ENDED_EARLY = "fewer of these lines may be enough: the cutting ended early"
DIFF_HAS_MORE = "the diff also has other changes, without which these lines do not run"
MORE_LINES_HERE = "[the older build has more lines here]"


def trying_differences(number: int) -> str:
    ran = count(number, "difference")
    return f"trying the {ran} in the Python that the repro runs, the likeliest first"


def lines_not_searched(why: Stop) -> str:
    return f"lines were not searched: {why.text}"


def not_enough_alone(sha: str) -> str:
    return f"undoing {sha[:12]} restores the old result, but adding it alone changes none"


def lines_not_enough(older: Build) -> str:
    return f"these lines are needed, but not enough: {older.name} behaves as before with them added"


def lines_may_be_enough(older: Build) -> str:
    unknown = "whether these lines are enough is not known"
    return f"{unknown}: adding them to {older.name} gave no evidence"


def undo_not_tried_on(far: Build) -> str:
    return f"the same undo was not tried on {far.name}"


def lines_changed_again(far: Build) -> str:
    return f"these lines have changed again by {far.name}, so the undo was not tried there"


def undo_on_far_end(far: Build, behaves_like: str | None) -> str:
    return {
        "before": f"the same undo restores the old result on {far.name} too",
        "after": f"the same undo changes nothing on {far.name}, which has a further cause",
        None: f"the same undo gave no evidence on {far.name}",
    }[behaves_like]


# A failure on one build

COMPILER_NOT_RECORDED = "the compiler was not searched: no Python was seen to import torch"
NEVER_COMPILES = "torch.compile, which the job does not call"
FAILS_UNCOMPILED = "torch.compile: it fails without it too"
NOT_WHILE_WATCHED = "no stage is named, since it does not show with the compiler's caches off"
NOT_WHILE_LISTED = "no step is named, since it does not show while the compiler's steps are listed"
STAGE_UNCONFIRMED = "no stage is named, since cold launches did not confirm the first that fails"
SETTINGS_OUT_OF_PROBES = "the probes ran out among the settings; --max-probes allows more"


def turn_is_over(sought: str) -> str:
    return f"the time to look for {sought} is spent; add `--depth line` to go on from here"


def nothing_moves_it(where: Stop) -> Stop:
    stop = Stop(where.code, "nothing that was tried mends it")
    return stop.after(where.text, ", and ") if where.text else stop


def workarounds_cut_short(why: Stop) -> str:
    return f"the search for what mends it ended early: {why.text}"


def other_values_of(axes: Sequence[str]) -> str:
    return f"every other value of {', '.join(axes)}"


def up_to_stage(base: Build, stage: str | None) -> str:
    return f"{base.name} up to {stage}" if stage else with_(base, "its compiler watched")


def no_stage_passes(uncompiled: Iterable[Outcome]) -> str:
    why = _first_reason(uncompiled)
    return f"no stage is named, since the job does not pass without torch.compile either: {why}"


def stages_told_nothing(stages: Sequence[str]) -> str:
    how = "the job fails in another way, or compiles less"
    return f"it may begin earlier: ended at {' or '.join(stages)}, {how}"


def without_steps(base: Build, steps: Sequence[str]) -> str:
    if not steps:
        return with_(base, "its steps listed")
    return without(base, steps[0] if len(steps) == 1 else count(len(steps), "step"))


def trying_steps(number: int) -> str:
    return f"trying the job without the {count(number, 'step')} that the compiler takes"


def may_be_fusion(steps: Sequence[str]) -> str:
    unknown = "a run with no fusion gave no evidence, so that may only change what is fused"
    return f"it passes without {', '.join(steps)}, but {unknown}"


def only_up_to(stage: str) -> str:
    return f"without that step it passes up to {stage}, but not with the job's own backend"


def steps_ruled_out(cleared: int, steps: int) -> str:
    return _of_all(cleared, steps, f"the {count(steps, 'step')} of the compiler")


def with_settings(base: Build, settings: Sequence[tuple[str, object]]) -> str:
    if len(settings) > 1:
        return with_(base, f"{len(settings)} other settings")
    return with_(base, f"{settings[0][0].partition('config.')[2]}={settings[0][1]!r}")


def trying_settings(number: int) -> str:
    return f"trying the {count(number, 'setting')} that the failing run reads, the likeliest first"


def settings_ruled_out(cleared: int, settings: int) -> str:
    return _of_all(cleared, settings, f"the {count(settings, 'setting')} that it reads")


def _of_all(some: int, total: int, whole: str) -> str:
    return whole if some == total else f"{some} of {whole}; the rest gave no evidence"


def no_answers(settings: Mapping[str, str]) -> str:
    told = ", ".join(f"{name} ({how})" for name, how in settings.items())
    return f"it passes with other values of these, which are no answer: {told}"


def not_when_pasted(line: str) -> str:
    return f"it passes if torch always reads `{line}`, but not with that line in a cold launch"


def unlike_eager(line: str, printed: str, eager: str, *, is_offered: bool) -> str:
    both = f"prints `{printed.strip()[:200]}`, and without the compiler `{eager.strip()[:200]}`"
    if is_offered:
        return f"with `{line}` the job {both}. The failing run differs from that too"
    return f"`{line}` is not offered: with it the job passes, but {both}"


def trying_newest(build: Build) -> str:
    return f"trying the newest {build.kind}, {build.name}"


def fixed_by(newest: Build) -> str:
    return f"it is fixed by {newest.name}; `--depth line` finds the first {newest.kind} that passes"


def newest_told_nothing(build: Build, outcomes: Iterable[Outcome]) -> str:
    return gave_no_evidence(build.name, None, outcomes)


def later_builds(newest: Build) -> str:
    return f"the newest {newest.kind}, {newest.name}"


# Tensors

MEASURING_NOISE = "the bits differ, so nudged runs of the good side measure what rounding can do"
RECORDING_OPERATORS = "running up to that step again, with its operators recorded"
FINDING_THE_PLACE = "looking for where in the job the tensors first differ"
SHOWS_WITHOUT_COMPILER = "it also shows with torch.compile turned off, where the place was found"
HIDDEN_BY_OPERATORS = "no operator is named, since it does not show while operators are recorded"
NEEDS_COMPILER_SPLIT = (
    "it needs torch.compile, so no operator is named. It still shows with a graph break at each"
    " module, where the place was found"
)
NEEDS_WHOLE_GRAPH = (
    "it goes with torch.compile turned off, and with a graph break at each module. So the place is"
    " no finer than the compiled region"
)
PARITY_NEEDS_GOOD = (
    "--parity tensors: with one cell, each build is held to the good one. Give it as --good, or"
    " add cells, as by --set tp=1,2."
)


def no_reference(good: Outcome) -> str:
    failure = headline(good.signatures[0]) if good.signatures else good.reason
    why = failure or "it calls no nn.Module that has parameters"
    return f"--parity tensors: {good.build.name} gives nothing to compare with: {why}."


def side_untested(cell: Cell, outcome: Outcome) -> Stop:
    side = f"{outcome.build.name} {cell_text(cell)}".strip()
    if outcome.status == "skip":
        return Stop("no_evidence", f"{side} is skipped: {outcome.reason}")
    return errors(side, outcome.reason)


def nothing_compared(failure: Signature | None, trouble: str | None) -> Stop:
    if failure:
        return Stop("no_start", "a run fails before it has a tensor to compare")
    why = "both sides must train an nn.Module that has parameters, or call it outside compiled code"
    return Stop("no_evidence", f"no tensor was compared: {trouble or why}")


def fails_otherwise(side: str, plain: Outcome) -> str:
    does = f"fails with {headline(plain.signatures[0])}" if plain.signatures else "passes"
    return f"observing changes how {side} ends: by itself it {does}"


def prints_otherwise(side: str, line: str) -> str:
    return f"observing changes what {side} prints, first in: {line[:200]}"


def of_comparison(
    found: "Comparison", sides: Sequence[str], ran: Sequence[Outcome], *, is_one: bool
) -> Iterator[str]:
    """Notes on how far two runs were compared, and under what conditions."""
    if seeded := found.bad.facts.get("seeded") or found.good.facts.get("seeded"):
        yield f"the job sets no seed for {seeded['text']}, so each run was given the same"
    if found.passed_over:
        others = count(found.passed_over, "other process", "other processes")
        yield f"only each rank's busiest process was compared, and not {others} with a model"
    if found.has("skipped"):
        yield "of a long run of calls with no backward, only the first were compared"
    if found.good.epsilon != found.bad.epsilon:
        coarser = sides[found.bad.epsilon > found.good.epsilon]
        yield f"{coarser} computes in a coarser type, and the noise is that type's"
    if found.place:
        yield from filter(None, [found.trouble])
        return
    if is_one and not found.has_recomputed:
        yield "no recompute was checked, since no checkpoint ran outside compiled code"
    if bits := found.first_bits:
        where = f", at {bits.key.name}" if bits.key.name else ""
        yield f"their bits first differ in step {bits.step}{where}"
    if found.is_blurred:
        yield "later steps were not compared: by then, rounding alone changes too much to tell"
    elif found.goes_on and not found.trouble:
        yield "later steps were not compared, as --steps says"
    elif failed := [side for side, each in zip(sides, ran, strict=True) if each.signatures]:
        yield f"they were compared up to where {failed[-1]} fails"
    elif found.good.steps != found.bad.steps:
        yield f"{sides[found.bad.steps > found.good.steps]} goes on after the other has ended"


# Reducing a finding

GATHERING = "gather   the program's own modules into one script"
CONFIRMING_SCRIPT = "confirm  the script, cold and alone in an empty folder"
WITHOUT_COMPILER = "without torch.compile"
NO_GOOD_SIDE = (
    "that finding has no good build, workaround or passing cell, so nothing could tell its bug from"
    " one that a cut has made."
)
NOTHING_TO_REDUCE = "that run found nothing to reduce. See `bisect show`."
OWN_COMMIT_HAS_TWO_SIDES = (
    "that finding is a commit of your own project, whose two sides no one script can hold. See its"
    " diff, or choose torch's or a package's finding with --finding."
)
NO_VALUE_DIFFERS = (
    "no value in the script's own code differs between the sides and repeats from run to run. Seed"
    " the job, or have it assert what is wrong, and search again."
)


def reducing(repro: str, finding: str) -> str:
    return f"reduce   {repro}, as it failed in run {finding}"


def not_one_program(commands: Sequence[Sequence[str]]) -> str:
    what = f"`{commands[0][0]}`" if len(commands) == 1 else f"{len(commands)} commands"
    return (
        f"that finding comes from {what}, and only one Python program can be reduced. Search again"
        " with the `python` or `torchrun` line itself, on one node and with few options."
    )


def cost_changes_with_cuts(metric: str) -> str:
    return (
        f"{metric} is a cost, which every cut changes. Have the script assert a limit, and search"
        " for that failure."
    )


def not_own_module(module: str) -> str:
    return f"`-m {module}` is no module of the working folder, so there is no code of yours to cut."


def not_a_plain_test(test: str) -> str:
    what = f"{test} has parameters" if test else "that finding is of no one test"
    return f"{what}, and only a plain test can be reduced. Call it from a script, and search that."


def cannot_parse(error: str) -> str:
    return f"this Python cannot read {error}. Install torchbisect under the job's own Python."


def not_shown(side: str, outcome: Outcome) -> str:
    did = outcome.reason or ("passes" if outcome.status == "pass" else "fails")
    for signature in outcome.signatures[:1]:
        did = f"fails with {headline(signature)}"
    return (
        f"as one script, the program does not do what the finding says: {side} it {did}. It may"
        f" have changed, or need its files as they lie. The logs are in {outcome.log}."
    )


def on_build(build: Build, finding: Finding | None) -> str:
    if finding and finding.torch_is_held and finding.package:
        is_before = finding.before_build is not None and finding.before_build.label == build.label
        version = finding.before if is_before else finding.after
        return f"with {finding.package} {short(version or '')}, on torch {build.torch.name}"
    return f"on torch {build.torch.name}"


def in_other_cell(moved: Cell, build: Build, bad: Build) -> str:
    return f"as with {cell_text(moved)}" + (f" on torch {build.name}" if build != bad else "")


def with_the_switch(side: str, switch: str | None, ranks: int | None) -> str:
    launch = f"on {count(ranks, 'rank')}" if ranks else "under plain python"
    return f"{launch} with {switch} = False, {side}" if switch else f"{launch}, {side}"


def cannot_confine(outcome: Outcome) -> str:
    why = outcome.reason or next(map(headline, outcome.signatures), "")
    return f"no cut can be tried safely here: {why}."


def with_the_diff(build: Build) -> str:
    return f"on {build.name} with the finding's diff"


def guard_does_not_hold(side: str) -> str:
    return f"as one script, the program's result does not flip {side}, so no cut was held to that"


def value_differs(bad: Sequence[float] | str, good: Sequence[float] | str) -> str:
    if isinstance(bad, str) or isinstance(good, str) or len(bad) != len(good):
        return "its assertion fails"
    ours, theirs = max(zip(bad, good, strict=True), key=lambda pair: abs(pair[0] - pair[1]))
    return f"its assertion fails, with {ours:.6g} in place of {theirs:.6g}"


def lines_left(lines: int, passes: Sequence[str]) -> str:
    how = ", ".join(name.replace("_", " ") for name in passes[:4])
    return f"lines    {lines}" + (f" ({how}{', ...' if passes[4:] else ''})" if how else "")


def script_heading(reduced: Reduced, build: Build) -> list[str]:
    sentences = [
        f"Fails {reduced.fails[0]} (Python {build.python}, {build.device}).",
        f"Passes {', and '.join(reduced.passes)}.",
        f"Run: {reduced.command}",
        f"Expected: exit code 0. Seen: {reduced.seen}",
    ]
    if not reduced.is_alone:
        sentences.append("Unfinished: it must still be run from the repro's own folder.")
    elif not reduced.is_confirmed:
        sentences.append(
            "Unconfirmed: it has run only in forks of a process that had imported torch."
        )
    return sentences
