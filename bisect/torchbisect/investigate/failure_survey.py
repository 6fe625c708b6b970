"""The search for a regression or a fix: from the cells at one end to a search for each group."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

from torchbisect.investigate import boundaries, groups, sampling
from torchbisect.investigate.failure_search import FailureSearch, SearchResult
from torchbisect.investigate.groups import Group
from torchbisect.investigate.targets import FailureTarget, headline, lacks_api, timed_out
from torchbisect.investigate.trials import Trials
from torchbisect.model.plans import Job
from torchbisect.model.records import cell_text
from torchbisect.search.bisection import runs_to_clear
from torchbisect.search.posterior import NO_RUNS, NOTHING_KNOWN

REPEATS = 30  # probes in all for noticing a flaky failure that passed at the bad end


class Searched(NamedTuple):
    group: Group
    result: SearchResult


class FailureSurvey:
    """Finds the failures that the cells show, and runs one `FailureSearch` for each."""

    def __init__(self, trials: Trials, jobs: Sequence[Job], named: FailureTarget | None) -> None:
        self.trials, self.jobs, self.named = trials, jobs, named
        self.options = trials.context.options
        self.say = trials.context.progress.say
        self.searched: list[Searched] = []
        self.anchor: int | None = None  # the end at which every cell was run
        self.bad_end: int | None = None  # where the user said that it fails
        self.first, self.last = 0, trials.size - 1

    def search(self, *, fix: bool) -> None:
        """Fill `searched`, from the failures at one end or else from those inside the window."""
        from_old = fix and self.trials.window.old_end_given
        anchor = self.anchor = self.survey_end(from_old)
        if anchor is None:
            return
        self.first, self.last = (anchor, self.last) if from_old else (0, anchor)
        found = self._groups(self.jobs, anchor)
        if fix and not from_old:  # the failure that was fixed lies somewhere further back
            self._look_inside(fix=True)
        elif not found:
            found = self.repeat(anchor)
        if not self.located:
            self.follow(found, fix=from_old)
        if not self.located and (from_old or not fix):
            self._look_inside(fix=fix)
        if fix and not self.searched and from_old:  # an API's arrival, for want of another fix
            self.follow(groups.failing(self.trials, self.jobs, anchor, self.named), fix=True)

    @property
    def located(self) -> bool:
        return any(searched.result.located for searched in self.searched)

    def follow(self, found: Iterable[Group], *, fix: bool) -> None:
        """Search each group. Those that fail at the far end too go first, while it is at hand."""
        queue = list(found)
        while queue:
            if self.far_end_known(fix):
                far = self.last if fix else self.first
                self._search(queue[0], fix, far).expect_good_start()
                self.trials.ensure((group.lead, far, True) for group in queue)
                queue.sort(key=lambda group: not self._shows(group, group.lead, far))
            queue += self._follow(queue.pop(0), fix)

    def repeat(self, index: int) -> list[Group]:
        """The groups that fail when the passing cells run again, once cold: they may be flaky."""
        # A suite's test is here because it has failed somewhere already.
        jobs = [job for job in self.jobs if job.test is None and self._passes(job, index)]
        clear = runs_to_clear(NO_RUNS, self.options.confidence)
        wanted = min(clear, self.options.max_probes, max(2, REPEATS // max(1, len(jobs))))
        trials = self.trials
        while True:
            runs = {job: len(trials.runs(job, index)) for job in jobs}
            if not (short := [job for job in jobs if runs[job] < wanted and trials.can_run(job)]):
                return []
            for job in short:
                trials.start(job, index, cold=runs[job] == 1)
            trials.finish()
            if found := self._groups(jobs, index):
                return found

    # The ends

    def survey_end(self, from_old: bool) -> int | None:
        """The build nearest that end on which some cell has a verdict, after running them all."""
        trials, window = self.trials, self.trials.window
        indices = range(trials.size) if from_old else range(trials.size)[::-1]
        given = window.new_end_given
        if from_old:
            given = window.reversed or self.options.good is not None
        self.bad_end = indices[0] if given else None
        for index in indices[:1] if given else sampling.inward(trials, indices):
            self._survey(index, indices[-1] if self.far_end_known(from_old) else None)
            if any(trials.has_verdict(job, index) for job in self.jobs):
                return index
            if trials.out_of_time:
                break
            self.say(f"{trials.labels[index]} cannot be tested")
        return None

    def _survey(self, index: int, far: int | None) -> None:
        trials, first = self.trials, self.jobs[0]
        wanted = [(job, index, False) for job in self.jobs]
        if far is not None and far != index:  # the far end is needed whatever this one shows
            trials.prefetch(first, [index, far])
            if len(self.jobs) == 1 and trials.width(first) > 1:
                wanted.append((first, far, True))
        trials.ensure(wanted)
        for job in self.jobs:
            if [outcome.status for outcome in trials.outcomes(job, index)] == ["error"]:
                trials.start(job, index)
        trials.finish()

    def far_end_known(self, fix: bool) -> bool:
        return fix or self.trials.window.old_end_given

    def _groups(self, jobs: Sequence[Job], index: int) -> list[Group]:
        trials = self.trials
        if not self.named and index < self.last:
            jobs = [job for job in jobs if not self._predates_api(job, index)]
        while True:
            found = groups.failing(trials, jobs, index, self.named)
            # A cell may time out only because the others ran beside it.
            doubtful = [g.lead for g in found if self._only_timed_out_in_company(g.lead, index)]
            doubtful = list(filter(trials.can_run, doubtful))
            if not doubtful or len(self.jobs) == 1:
                return found
            for job in doubtful:
                trials.start(job, index, cold=True, alone=True)
            trials.finish()

    def _predates_api(self, job: Job, index: int) -> bool:
        shown = groups.shown(self.trials, job, index)
        return lacks_api(shown) and index in sampling.too_old(self.trials, job)

    def _only_timed_out_in_company(self, job: Job, index: int) -> bool:
        runs = self.trials.runs(job, index)
        return any(timed_out(t.outcome) for t in runs) and not any(t.probe.alone for t in runs)

    def _passes(self, job: Job, index: int) -> bool:
        target = self.named or FailureTarget()
        outcomes = self.trials.outcomes(job, index)
        failed = any(map(target.find, outcomes)) or (
            not self.named and bool(groups.shown(self.trials, job, index))
        )
        return not failed and any(map(target.passed, outcomes))

    def _shows(self, group: Group, job: Job, index: int) -> bool:
        return any(map(group.target.find, self.trials.outcomes(job, index)))

    # One group

    def _follow(self, group: Group, fix: bool, far: int | None = None) -> list[Group]:
        """The groups that are left to search after a search with this one's cheapest cell."""
        open_ended = far is None and not self.far_end_known(fix)
        if far is None:
            far = self.last if fix else self.first
        self._introduce(group, fix)
        result = self._search(group, fix, far, open_ended=open_ended).run()
        if result.kind == "no_failure":  # it was the launch or the load that failed
            others = groups.failing(self.trials, group.jobs, group.at, self.named)
            return [g for g in others if (g.lead, g.target) != (group.lead, group.target)]
        *earlier, last = [result] if self.named else boundaries.split(self.trials, result)
        agreeing = self._agreeing(replace(group, target=last.target), last)
        left = []
        for part in earlier:
            alike = Group(tuple(agreeing), part.target, part.span[-1])
            sharing = self._agreeing(alike, part)
            self._add(Searched(alike.only(sharing), part))
            left.append(alike.only([job for job in agreeing if job not in sharing]))
        self._add(Searched(Group(tuple(agreeing), last.target, group.at), last))
        left.append(group.only([job for job in group.jobs if job not in agreeing]))
        return [each for each in left if each.jobs]

    def _search(
        self, group: Group, fix: bool, far: int, *, open_ended: bool = False
    ) -> FailureSearch:
        span = range(far, group.at - 1, -1) if fix else range(far, group.at + 1)
        alike = (s.result for s in self.searched if s.result.target == group.target)
        rates = next((r.runs for r in alike if r.job is group.lead and r.is_flaky), NOTHING_KNOWN)
        return FailureSearch(
            self.trials, group.lead, group.target, span, open_ended=open_ended, known=rates
        )

    def _introduce(self, group: Group, fix: bool) -> None:
        found = filter(None, map(group.target.find, self.trials.outcomes(group.lead, group.at)))
        where = f" in {cell_text(group.lead.cell)}" if group.lead.cell else ""
        where += f" in {group.lead.test}" if group.lead.test else ""
        edge = "the fix" if fix else "the start"
        if signature := next(found, None):
            self.say(f"searching{where} for {edge} of {headline(signature)}")

    def _agreeing(self, group: Group, result: SearchResult) -> list[Job]:
        """The cells that do on the last two builds what the searched one did."""
        if not result.settled or result.bad is None:
            return list(group.jobs)
        others, trials = group.jobs[1:], self.trials
        good, bad, flaky = result.good, result.bad, result.is_flaky
        trials.survey(others, *([bad] if good is None else [good, bad]))

        def agrees(job: Job) -> bool:
            if trials.out_of_time:
                return True
            if not flaky and not self._shows(group, job, bad):
                return False
            if not self.named and not boundaries.keeps_subject(
                trials, job, group.target, bad, group.at
            ):
                return False
            if good is None or result.runs.good.fails:  # one run of it tells nothing
                return True
            alike = FailureTarget((result.rival,)).find if result.rival else group.target.passed
            return not self._shows(group, job, good) and any(map(alike, trials.outcomes(job, good)))

        return [group.lead, *filter(agrees, others)]

    def _add(self, new: Searched) -> None:
        """Keep a search, joined with that of any split-off cells which reached the same answer."""

        def place(searched: Searched) -> object:
            result = searched.result
            return searched.group.target, result.kind, result.good, result.bad

        for at, old in enumerate(self.searched):
            if place(old) == place(new):
                jobs = dict.fromkeys((*old.group.jobs, *new.group.jobs))
                self.searched[at] = old._replace(group=old.group.only(list(jobs)))
                return
        self.searched.append(new)

    # Both ends agree

    def _look_inside(self, *, fix: bool) -> None:
        trials = self.trials
        # Where a failure is flaky, a build that passes once is no news.
        always = (s for s in self.searched if s.result.kind == "always_failing")
        stuck = [s for s in always if not s.result.is_flaky]
        at = self.first if fix and trials.window.old_end_given else self.last
        taken = {job for searched in self.searched for job in searched.group.jobs}
        failing = {job for group in self._groups(self.jobs, at) for job in group.jobs}
        clean = [job for job in self.jobs if job not in taken and job not in failing]
        jobs = [*(s.group.lead for s in stuck), *clean]
        if not jobs or trials.out_of_time:
            return
        if trials.size > 2:
            self.say("the ends show no change to search for: looking inside")
        for job in jobs:  # a stored outcome may make every visit needless
            trials.recall(job, range(trials.size))
        visits = chain(
            sampling.turns(trials, clean) if self.named else (),
            sampling.inside(trials, jobs, sampling.look_limit(trials, jobs), strides=fix),
        )
        while not (self._broke_inside(clean, fix) or self._passed_inside(stuck)):
            if next(visits, None) is None:
                break

    def _broke_inside(self, jobs: Sequence[Job], fix: bool) -> bool:
        for index in range(self.last, self.first - 1, -1):
            if found := self._groups(jobs, index):
                count = len(self.searched)
                # The side that was asked for goes first, and tells the other how often it fails.
                for towards_fix in (fix, not fix):
                    has_room = index < self.last if towards_fix else index > self.first
                    if has_room and not (fix and self.located):
                        self.follow(found, fix=towards_fix)
                self._tidy(count)
                return self.located or len(self.searched) > count
        return False

    def _passed_inside(self, stuck: list[Searched]) -> bool:
        for searched in list(stuck):
            group = searched.group
            passes = (
                index
                for index in range(self.last - 1, self.first, -1)
                if any(map(group.target.passed, self.trials.outcomes(group.lead, index)))
                and not self._shows(group, group.lead, index)
            )
            if (index := next(passes, None)) is None:
                continue
            stuck.remove(searched)
            self.searched.remove(searched)
            count = len(self.searched)
            ends = sorted((searched.result.bad or 0, group.at))
            for fix, end in zip((True, False), ends, strict=True):
                queue = [Group(group.jobs, group.target, end)] if (end < index) == fix else []
                while queue:
                    queue += self._follow(queue.pop(0), fix, index)
            self._tidy(count, searched)
        return self.located

    def _tidy(self, start: int, whole: Searched | None = None) -> None:
        """Of the searches on both sides of a build, drop one in which nothing changes."""
        sides = sorted(self.searched[start:], key=lambda s: min(s.result.span))  # oldest first
        changed = {job for s in sides if s.result.located for job in s.group.jobs}
        kept = [s for s in sides if s.result.located or s.group.lead not in changed]
        del self.searched[start:]
        if changed or not sides or any(s.result.kind != "always_failing" for s in sides):
            self.searched += kept
            return
        group = (whole or sides[0]).group  # it is flaky, and was there all along
        span = range(self.first, self.last + 1)
        self.searched.append(
            Searched(group, FailureSearch(self.trials, group.lead, group.target, span).run())
        )
