"""The levels of a failure, on a simulated compiler whose behaviour each test states."""

import gzip
import json
import random
from dataclasses import replace
from itertools import count, product

import pytest

from standins.prober import (
    OnlyTorch,
    context_of,
    failure,
    number,
    outcome_of,
    plan_of,
    releases,
)
from torchbisect.investigate.flow import investigate
from torchbisect.model.records import cell_text
from torchbisect_workers.inside.compiler.protocol import BACKENDS, Intervention
from torchbisect_workers.inside.compiler_hook import INTERVENTION

BUG = failure("wrong result")
HANG = failure("no exit", kind="timeout")
STEPS = [
    *("meta aten.a", "decomposition aten.b", "pass early", "pattern fold", "pass late"),
    *("fusion aten.a", "lowering aten.a", "fusion aten.c", "lowering aten.c", "codegen Vectors"),
]
SETTINGS = [f"torch._inductor.config.s{n}" for n in range(40)]


class Run:
    """One simulated run, as a test's rule sees it."""

    def __init__(self, probe):
        asked = Intervention(**json.loads(probe.job.env.get(INTERVENTION, "{}")))
        self.probe, self.cell, self.build = probe, probe.job.cell, number(probe.build)
        self.stage = list(BACKENDS).index(asked.stage or "inductor")
        self.without, self.lists = set(asked.without or ()), asked.without is not None
        names = [name for name, _ in asked.forced] + asked.pasted.split(" = ")[:1]
        self.changed = {int(name.rpartition(".s")[2]) for name in names if name in SETTINGS}
        self.prints, self.frames = "", ["frame\tf\twhole"]


@pytest.fixture
def explain(tmp_path):
    """`rule(run)` gives whether it passes, or else what `outcome_of` takes."""
    folders = count()

    def run(rule, plan=None, size=1, earlier=None, budget=None, **options):
        def behave(probe):
            run, folder = Run(probe), tmp_path / str(next(folders))
            did = rule(run)
            folder.mkdir()
            events = ["process\t0\tcompiler", "backend\tinductor", *run.frames]
            events += [f"step\t{name}\t\ttorch/x.py\t1\tf" for name in STEPS]
            events += [f"setting\t{name}\tFalse\t0\ttorch/x.py" for name in SETTINGS]
            (folder / "recording0.gz").write_bytes(gzip.compress("\n".join(events).encode()))
            (folder / "rank0.log").write_text(run.prints)
            did = {True: "pass", False: BUG}[did] if isinstance(did, bool) else did
            return replace(outcome_of(probe, did), log=str(folder))

        prober = OnlyTorch(behave, 2, earlier=earlier, budget=budget)
        options = {"depth": None, **(options or {"torch": "1.0.0"})}
        result = investigate(context_of(prober, releases(size), **options), plan or plan_of())
        run.prober, run.exit_code = prober, result.exit_code
        return result.findings[0]

    return run


def names(steps):
    return [step.name for step in steps]


def texts(finding):
    return [each.text for each in finding.diagnosis.workarounds]


def grid(**axes):
    axes = {axis: tuple(values.split()) for axis, values in axes.items()}
    cells = [dict(zip(axes, row, strict=True)) for row in product(*axes.values())]
    plan = plan_of(*cells, axes=axes)
    return replace(plan, job_in=lambda cell: next(j for j in plan.jobs if j.cell == cell))


# Stages and steps


@pytest.mark.parametrize(("at", "stage"), list(enumerate(BACKENDS)))
def test_the_first_stage_that_fails_is_named(explain, at, stage):
    assert explain(lambda run: run.stage < at).diagnosis.compiler.stage == stage


def test_a_stage_that_fails_in_another_way_is_no_pass(explain):
    finding = explain(lambda run: failure("other") if run.stage == 3 else run.stage < 3)
    assert finding.diagnosis.compiler.stage == "inductor"
    assert any("may begin earlier: ended at decompositions" in note for note in finding.notes)


def test_an_error_that_the_compiler_only_words_anew_gets_no_stage(explain):
    finding = explain(lambda run: failure("index 9", "IndexError") if run.stage < 4 else False)
    assert finding.diagnosis.compiler is None
    assert any(note.endswith("either: IndexError: index 9") for note in finding.notes)


def test_of_two_steps_that_mend_the_later_is_the_cause(explain):
    mending = {"pattern fold", "decomposition aten.b"}
    found = explain(lambda run: run.stage < 4 or bool(run.without & mending)).diagnosis.compiler
    assert names(found.steps) == ["pattern fold"]
    assert names(found.other_steps) == ["decomposition aten.b"]
    assert explain.exit_code == 0


def test_steps_of_two_kinds_may_be_needed_together(explain):
    both = {"pass early", "codegen Vectors"}
    found = explain(lambda run: run.stage < 4 or both <= run.without).diagnosis.compiler
    assert set(names(found.steps)) == both


def test_a_step_that_the_compiler_cannot_do_without_hides_no_other(explain):
    def rule(run):
        if "pass late" in run.without:
            return failure("not lowered")
        return run.stage < 4 or "pass early" in run.without

    assert names(explain(rule).diagnosis.compiler.steps) == ["pass early"]


def test_a_lowering_that_only_changes_the_fusion_is_not_the_cause(explain):
    mending = {"lowering aten.a", "fusion aten.a"}
    found = explain(lambda run: run.stage < 4 or bool(run.without & mending)).diagnosis.compiler
    assert (names(found.steps), names(found.by_fusion)) == ([], ["lowering aten.a"])


def test_a_release_whose_steps_cannot_be_listed_still_gets_its_stage_and_setting(explain):
    finding = explain(lambda r: failure("no way in") if r.lists else r.stage < 4 or 3 in r.changed)
    assert (finding.diagnosis.compiler.stage, len(texts(finding))) == ("inductor", 1)
    assert any(note.startswith("no step is named") for note in finding.notes)


def test_a_step_that_mends_only_a_warm_launch_is_not_named(explain):
    finding = explain(lambda r: r.stage < 4 or ("pass late" in r.without and not r.probe.cold))
    assert not finding.diagnosis.compiler.steps and explain.exit_code == 1


@pytest.mark.parametrize("seed", range(12))
def test_a_flaky_failure_gets_no_step_or_setting_by_chance(explain, seed):
    dice = random.Random(seed)
    finding = explain(lambda r: r.stage < 4 or "pass late" in r.without or dice.random() < 0.4)
    compiler = finding.diagnosis.compiler
    assert not compiler or names(compiler.steps) in ([], ["pass late"])
    assert texts(finding) == []


def test_a_step_without_which_the_job_falls_back_to_eager_is_not_the_cause(explain):
    def rule(run):
        if "pass late" in run.without:
            run.frames.append("raised\tf\tBackendCompilerFailed")
        return run.stage < 4 or bool(run.without & {"pass late", "decomposition aten.b"})

    found = explain(rule).diagnosis.compiler
    assert (names(found.steps), found.other_steps) == (["decomposition aten.b"], ())


def test_a_lowering_is_not_named_unless_fusion_is_ruled_out(explain):
    def rule(run):
        if "fusion aten.a" in run.without:
            return failure("cannot be stored")
        return run.stage < 4 or "lowering aten.a" in run.without

    finding = explain(rule)
    assert not finding.diagnosis.compiler.steps
    assert any("passes without lowering aten.a, but" in note for note in finding.notes)


@pytest.mark.parametrize("bug", [BUG, HANG], ids=["crash", "hang"])
def test_a_mended_job_that_runs_far_longer_gets_its_time(explain, bug):
    def rule(run):
        if "pass late" in run.without or 39 in run.changed:
            return run.probe.job.timeout > 25 or HANG
        return run.stage < 4 or bug

    finding = explain(rule)
    assert names(finding.diagnosis.compiler.steps) == ["pass late"]
    assert texts(finding) == [f"{SETTINGS[39]} = False"]


# Settings


def test_a_setting_is_found_beside_ones_that_break_the_run_or_compile_less(explain):
    def rule(run):
        if 2 in run.changed:
            return failure("bad setting")
        if 39 in run.changed:
            run.frames = ["frame\tf\tbroken"]
        return bool(run.changed & {3, 39})

    assert texts(explain(rule)) == [f"{SETTINGS[3]} = False"]


def test_a_setting_with_which_the_job_prints_a_wrong_number_is_not_offered(explain):
    def rule(run):
        passes = run.stage == 0 or bool(run.changed & {30, 3})
        run.prints = f"loss={9.5 if 30 in run.changed else 1.5}\n" if passes else ""
        return passes

    finding = explain(rule)
    assert texts(finding) == [f"{SETTINGS[3]} = False"]
    assert any("prints `loss=9.5`" in note for note in finding.notes)


def test_a_slow_workaround_has_its_cost_and_comes_last(explain):
    def rule(run):
        if 5 in run.changed:
            return replace(outcome_of(run.probe, "pass"), seconds=14.0)
        return run.build > 0 or replace(BUG, kind="mismatch")

    workarounds = explain(rule, size=2).diagnosis.workarounds
    assert [(each.kind, each.slowdown) for each in workarounds] == [
        ("release", None),
        ("setting", 14.0),
    ]


def test_a_setting_claims_only_the_cells_that_it_mends_cold(explain):
    finding = explain(lambda run: 7 in run.changed and run.cell["ac"] == "a", grid(ac="a b"))
    [workaround] = finding.diagnosis.workarounds
    assert (len(finding.cells), workaround.cells) == (2, ({"ac": "a"},))


# Cells


def test_the_least_cell_and_its_axes_are_found_outside_a_sample(explain):
    plan = grid(tp="1 2", compile="none on", ac="none full")
    finding = explain(lambda run: run.cell["compile"] == "none", replace(plan, jobs=plan.jobs[-1:]))
    assert cell_text(finding.diagnosis.least_cell) == "tp=1 compile=on ac=none"
    assert (finding.diagnosis.needed_axes, texts(finding)) == (("compile",), ["compile=none"])
    assert finding.diagnosis.workarounds[0].cells == (plan.jobs[-1].cell,)


def test_an_axis_whose_other_value_is_skipped_is_not_ruled_out(explain):
    finding = explain(lambda run: run.cell["tp"] == "2" and "skip", grid(tp="1 2", ac="none full"))
    assert finding.diagnosis.ruled_out[0] == "every other value of ac"


def test_no_change_of_cell_is_offered_that_another_cell_disproves(explain):
    def rule(run):
        cell = run.cell
        return cell["ac"] == "none" or (cell["route"], cell["compile"]) == ("fixed", "none")

    plan = grid(route="fixed learned", compile="none on", ac="none full")
    finding = explain(rule, plan, size=2, good="1.0.0", bad="1.1.0")
    assert (finding.workaround["ac"], texts(finding), explain.exit_code) == ("none", ["ac=none"], 1)
    cold = {cell_text(probe.job.cell) for probe in explain.prober.ran if probe.cold}
    assert {cell_text(cell | {"ac": "none"}) for cell in finding.cells} <= cold


def test_a_cell_that_passes_only_warm_is_no_workaround(explain):
    finding = explain(
        lambda run: run.cell["ac"] == "none" and not run.probe.cold, grid(ac="none b")
    )
    assert (texts(finding), finding.workaround) == ([], None)


# Releases


def test_the_first_release_that_passes_is_offered(explain):
    finding = explain(lambda run: run.build >= 5, size=9)
    assert (finding.fixed_in, finding.still_in, texts(finding)) == ("1.5.0", None, ["torch==1.5.0"])


def test_a_release_that_passes_is_found_before_one_that_fails_in_another_way(explain):
    finding = explain(lambda run: failure("new bug") if run.build > 5 else run.build > 2, size=9)
    assert (finding.fixed_in, texts(finding)) == ("1.3.0", ["torch==1.3.0"])


def test_a_release_that_mends_only_some_cells_is_no_fix(explain):
    finding = explain(lambda run: run.build >= 2 and run.cell["ac"] == "a", grid(ac="a b"), size=5)
    assert finding.fixed_in is None
    assert {each.cells[0]["ac"] for each in finding.diagnosis.workarounds} == {"a"}


@pytest.mark.parametrize("seed", range(20))
def test_a_lucky_pass_on_a_later_release_is_no_workaround(explain, seed):
    dice = random.Random(seed)
    finding = explain(lambda run: dice.random() < 0.2, size=5)
    compiler = finding.diagnosis.compiler
    assert (texts(finding), finding.fixed_in) == ([], None)
    assert not compiler or compiler.stage == "eager"


def test_a_regression_names_the_later_release_that_mends_it(explain):
    ends = {"size": 9, "good": "1.0.0", "bad": "1.3.0"}
    finding = explain(lambda run: not 2 <= run.build < 6, **ends)
    assert (finding.fixed_in, texts(finding)) == (None, ["torch==1.1.0", "torch==1.8.0"])
    finding = explain(lambda run: not 2 <= run.build < 6, **ends, depth="line")
    assert (finding.fixed_in, texts(finding)) == ("1.6.0", ["torch==1.1.0", "torch==1.6.0"])


def test_a_metrics_workaround_claims_only_the_cell_whose_sizes_are_known(explain):
    def rule(run):
        is_good = run.build < 2 or (3 in run.changed and run.cell["ac"] == "a")
        return {"loss": {"a": 100.0, "b": 10.0}[run.cell["ac"]] * (1 if is_good else 2)}

    finding = explain(rule, grid(ac="a b"), size=4, good="1.0.0", bad="1.3.0", metric="loss")
    assert texts(finding) == [f"{SETTINGS[3]} = False", "torch==1.1.0"]
    assert all(each.cells == ({"ac": "a"},) for each in finding.diagnosis.workarounds)


def test_a_regression_lists_a_setting_a_cell_and_its_good_release(explain):
    def rule(run):
        return run.build < 2 or run.cell["ac"] == "none" or 11 in run.changed

    finding = explain(rule, grid(ac="none full"), size=4, good="1.0.0", bad="1.3.0")
    assert texts(finding) == [f"{SETTINGS[11]} = False", "ac=none", "torch==1.1.0"]
    assert finding.diagnosis.compiler is None


# Budgets and stored outcomes


def test_a_budget_keeps_what_was_found(explain):
    finding = explain(lambda run: run.stage < 4, budget=22)
    assert (finding.stop.code, finding.diagnosis.compiler.stage) == ("budget", "inductor")


def test_an_earlier_commands_outcomes_decide_nothing(explain):
    def mended_by(step, setting, release):
        return lambda r: (
            r.stage < 4 or step in r.without or setting in r.changed or r.build >= release
        )

    explain(mended_by("pass late", 3, 2), size=5)
    finding = explain(mended_by("pass early", 20, 3), size=5, earlier=explain.prober.store)
    assert names(finding.diagnosis.compiler.steps) == ["pass early"]
    assert texts(finding) == [f"{SETTINGS[20]} = False", "torch==1.3.0"]


def test_an_earlier_command_rules_nothing_out(explain):
    explain(lambda run: run.stage < 4 or run.build > 0, size=2)
    rule = lambda run: run.stage < 4 or run.build > 0 or 9 in run.changed  # noqa: E731
    assert f"{SETTINGS[9]} = False" in texts(explain(rule, size=2, earlier=explain.prober.store))


def test_errors_and_a_lack_of_probes_are_not_told_as_nothing_found(explain):
    finding = explain(lambda run: "error" if INTERVENTION in run.probe.job.env else False)
    assert (finding.stop.code, explain.exit_code) == ("errors", 3)
    finding = explain(lambda run: run.stage < 4, torch="1.0.0", max_probes=12)
    assert finding.stop.code == "max_probes"
