"""What was not judged is not green: lost tests, and steps behind a known failure."""

from dataclasses import replace

import pytest

from standins.prober import failure, number, outcome_of, plan_of
from standins.suites import CRASH, Suite, between, suite_plan
from torchbisect.matrix import exit_code
from torchbisect.model.plans import Known
from torchbisect.model.records import Frame, Run
from torchbisect.reports.grid import Grid
from torchbisect.reports.upgrade import Upgrade

OLD = failure("an old bug")
OLD_IS_KNOWN = Known({}, None, "old bug", "reported", ("a.py::old",))


class Shrinking(Suite):
    """From build 2 on, `a.py::gone` is not collected."""

    def __call__(self, probe):
        outcome = super().__call__(probe)
        kept = {id: t for id, t in outcome.tests.items() if id != "a.py::gone"}
        return replace(outcome, tests=kept) if number(probe.build) >= 2 else outcome


def shrinking(nights, others=None, **fields):
    nights.behave = Shrinking({**(others or {}), "a.py::gone": lambda *_: None}, passing=1)
    plan = suite_plan(**fields)
    nights.plan = replace(plan, repro=replace(plan.repro, workdir=nights.home))


def upgrade(report):
    return Upgrade(Grid(Run("id", "run", (), "", 0, results=report.results)))


@pytest.mark.parametrize("accepts", [None, "another reason", "not collected"])
def test_the_exit_code_agrees_with_the_upgrade_report(nights, accepts):
    known = (Known({}, None, accepts, "dropped upstream", ("a.py",)),) if accepts else ()
    shrinking(nights, known=known)
    expected = (0, "1.2.0") if accepts == "not collected" else (3, "1.1.0")
    for _ in range(2):
        report = nights.run(2, 0, 1)
        assert (exit_code(report), upgrade(report).newest_safe) == expected


def test_a_lost_test_never_becomes_its_own_baseline(nights):
    shrinking(nights, {"a.py::old": between(0, 99, OLD)}, known=(OLD_IS_KNOWN,))
    assert exit_code(nights.run(1)) == 0
    for night in range(70):  # more than a comparison looks through
        nights.setting["lock"] = str(night)
        report = nights.run(2)
        assert (exit_code(report), exit_code(report, "new")) == (3, 3)
    reason = report.results[0].outcome.tests["a.py::gone"].reason
    assert reason.startswith("it ran on 1.1.0 and does not now (it is not collected)")


def test_a_night_that_did_not_reach_a_test_does_not_hide_its_loss(nights):
    shrinking(nights, {"a.py::crash": between(1, 1, CRASH)})
    assert [exit_code(nights.run(night)) for night in range(3)] == [0, 1, 3]


def test_the_user_may_remove_a_test_or_choose_others(nights):
    (nights.home / "a.py").write_text("def gone(): pass")
    shrinking(nights)
    assert [exit_code(nights.run(night)) for night in (1, 2)] == [0, 3]
    shrinking(nights, tests=("fine.py",))
    assert exit_code(nights.run(3)) == 0
    shrinking(nights)
    (nights.home / "a.py").write_text("def renamed(): pass")
    assert exit_code(nights.run(4)) == 0


@pytest.mark.parametrize(
    ("known", "code"), [((), 3), ((Known({"ac": ("full",)}, None, None, ""),), 0)]
)
def test_a_cell_that_is_now_skipped(nights, known, code):
    nights.plan = plan_of({"ac": "none"}, {"ac": "full"}, {"ac": "never"}, known=known)
    runs_until = {"none": 9, "full": 0, "never": -1}
    nights.behave = lambda p: "pass" if number(p.build) <= runs_until[p.job.cell["ac"]] else "skip"
    report = nights.run(0, 1)
    assert (exit_code(report), upgrade(report).steps[0].is_safe) == (code, not code)
    assert exit_code(nights.run(2)) == code


def test_a_build_that_the_budget_did_not_reach_is_not_safe(nights):
    report = nights.run(0, 1, budget=2)
    assert (exit_code(report), exit_code(report, "new")) == (3, 0)


def with_command(nights, behave, *words, junit=None):
    plan = suite_plan(known=(OLD_IS_KNOWN,), junit=junit)
    nights.plan = replace(plan, jobs=(replace(plan.jobs[0], commands=(words,)),))
    nights.behave = behave


@pytest.mark.parametrize(
    ("words", "junit", "probes", "code"),
    [
        (("python", "-m", "pytest"), None, 1, 0),
        (("make", "test"), None, 2, 0),
        (("ctest",), "out.xml", 1, 0),
        (("./ci.sh",), "out.xml", 2, 3),
    ],
)
def test_only_a_command_with_steps_runs_again(nights, words, junit, probes, code):
    suite = Suite({"a.py::old": between(0, 9, OLD)}, passing=1)

    def behave(probe):  # only pytest can be told to leave tests out
        return suite(replace(probe, job=replace(probe.job, tests_done=())) if junit else probe)

    with_command(nights, behave, *words, junit=junit)
    assert (exit_code(nights.run(0)), len(nights.prober.ran)) == (code, probes)


def test_later_steps_that_could_not_run_are_not_green(nights):
    suite = Suite({"a.py::old": between(0, 9, OLD)})
    with_command(nights, lambda p: outcome_of(p, "error") if p.job.tests_done else suite(p), "tox")
    assert exit_code(nights.run(0)) == 3
    assert exit_code(nights.run(1, budget=1), "new") == 3


@pytest.mark.parametrize(
    ("script", "code"),
    [
        (
            "#!/bin/sh\nset -e  # stop\nN=${N:-2}\nA=1 torchrun -m lab.fit \\\n  -v 2>&1 | tee log",
            0,
        ),
        ("python data.py\npython fit.py; echo done", 0),
        ("python fit.py && diff out expected", 3),
        ("python fit.py --tp 1\npython fit.py --tp 2", 3),
        ("for n in 1 2; do python fit.py $n; done", 3),
        ("python fit.py 'unclosed", 3),
    ],
)
def test_another_known_failure_is_green_only_in_the_last_step(nights, script, code):
    (nights.home / "job.sh").write_text(script)
    plan = plan_of(known=(Known({}, None, "old bug", "reported"),))
    repro = replace(plan.repro, workdir=nights.home)
    job = replace(plan.jobs[0], repro=repro, commands=(("bash", "-e", "job.sh"),))
    nights.plan = replace(plan, repro=repro, jobs=(job,))
    nights.behave = lambda probe: replace(OLD, frames=(Frame("fit.py", "<module>"),))
    assert [exit_code(nights.run(night)) for night in range(2)] == [code, code]


def test_steps_behind_known_failures_are_judged(site):
    site.offer_pytest()
    for n in (1, 2):
        site.release(
            f"2.{n}.0", {"torch/__init__.py": f"from .version import __version__\nN = {n}"}
        )
    site.write("test_io.py", "def test_old(): raise OSError('reported')")
    site.write("test_ops.py", "def test_old(): raise OSError('reported')\ndef test_sum(): pass")
    site.write("smoke.py", "import torch\nif torch.N == 2: raise SystemExit('the loss rose')")
    site.write("ci.sh", "pytest -q test_io.py && pytest -q test_ops.py && python smoke.py")
    known = "[{test: '*::test_old', match: reported}]"
    repro = f"{{command: sh ci.sh, files: '*.py', requires: pytest, known: {known}}}"
    site.write("matrix.yaml", f"repros:\n  ci: {repro}")
    found = site.json("run", "--torch=2.1,2.2", "--bisect", "--depth=release", code=1)
    assert [(r["expected"], len(r["tests"])) for r in found["results"]] == [(True, 3), (False, 3)]
    [new] = found["upgrade"]["builds"][0]["new"]
    assert "the loss rose" in new["signature"]["message"]
    assert [(f["kind"], f["after"]) for f in found["findings"]] == [("regression", "2.2.0")]
