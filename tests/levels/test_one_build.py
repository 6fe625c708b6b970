"""`bisect start --torch`, through real processes, on a stand-in compiler."""

import pytest

from standins import compiling_torch

WRONG = "import torch\nassert torch.compile(lambda x: x)(1) == 1, 'wrong result'\n"
FOLD = "torch._inductor.config.fold = False"


@pytest.fixture
def world(site):
    for version, is_buggy in {"2.1.0": True, "2.2.0": True, "2.3.0": False, "2.4.0": False}.items():
        site.release(version, compiling_torch.files(is_buggy=is_buggy))
    return site


def workarounds(finding):
    return [(each["kind"], each["text"]) for each in finding["workarounds"]]


def test_a_script_on_two_ranks_gets_its_stage_step_setting_release_and_backport(world):
    world.write("bug.py", WRONG)
    [finding] = world.json("start", "bug.py", "--torch", "2.1.0", "--ranks", 2, code=0)["findings"]
    compiler = finding["compiler"]
    assert (compiler["stage"], compiler["steps"]) == ("inductor", ["pass fold_constants"])
    assert [(p["file"], p["line"]) for p in compiler["places"]] == [
        ("torch/_inductor/fx_passes/post_grad.py", 7)
    ]
    assert compiler["other_steps"] == []  # the pass that calls it is no second cause
    assert workarounds(finding) == [("setting", FOLD), ("release", "torch==2.3.0")]
    assert (finding["fixed_in"], finding["backport"]["applies_to"]) == ("2.3.0", "2.1.0")

    issue = world.bisect("show", "--format", "issue", code=0).stdout
    assert all(f"`{said}`" in issue for said in ("inductor", "pass fold_constants", FOLD))
    world.write("fix.diff", world.here("show", "--format", "diff"))
    world.bisect("run", "bug.py", "--torch", "2.1.0", "--patch", "fix.diff", code=0)


def test_a_test_of_a_suite_is_explained_in_the_python_that_a_shell_starts(world):
    world.offer_pytest()
    world.write(
        "test_it.py",
        f"import torch\ndef test_other():\n    pass\ndef test_it():\n    {WRONG.splitlines()[1]}\n",
    )
    words = "--with", "pytest", "--", "sh", "-c", "python -m pytest -q $0", "test_it.py"
    run = world.json("start", "--good", "2.1.0", "--bad", "2.2.0", *words, code=1)
    [finding] = run["findings"]
    assert (finding["kind"], finding["tests"]) == ("always_failing", ["test_it.py::test_it"])
    assert finding["compiler"]["steps"] == ["pass fold_constants"]
    assert workarounds(finding) == [("setting", FOLD), ("release", "torch==2.3.0")]


def test_a_setting_that_compiles_less_or_hides_the_error_is_no_answer(world):
    world.write("bug.py", "import torch\ntorch.compile(lambda x: print() or x)(1)\n")
    [finding] = world.json("start", "bug.py", "--torch", "2.4.0", code=0)["findings"]
    assert finding["compiler"]["stage"] == "dynamo"
    assert workarounds(finding) == [("setting", "torch._dynamo.config.allow_printing = True")]


@pytest.mark.parametrize(
    "script",
    [
        "torch._inductor.config.reorder = True\nf = torch.compile(lambda x: x)",
        "f = torch.compile(lambda x: x, options={'reorder': True})",
    ],
)
def test_a_setting_of_the_jobs_own_is_named_with_its_line(world, script):
    world.write("bug.py", f"import torch\n{script}\nassert f(1) == 1\n")
    [finding] = world.json("start", "bug.py", "--torch", "2.4.0", code=0)["findings"]
    [workaround] = finding["workarounds"]
    assert workaround["text"] == "torch._inductor.config.reorder = False"
    assert workaround["replaces"] == "bug.py:2"


def test_a_failure_that_nothing_moves_lists_what_was_ruled_out(world):
    world.write("bug.py", "import torch\nassert torch.compile(lambda x: x)(1) == 5, 'own bug'\n")
    [finding] = world.json("start", "bug.py", "--torch", "2.3.0", code=1)["findings"]
    assert (finding["compiler"]["stage"], finding["workarounds"]) == ("eager", [])
    assert finding["stopped_because"] == "nothing that was tried mends it"
    assert finding["ruled_out"][-1] == "the newest release, 2.4.0"
    assert "bisect diverge bug.py --torch 2.3.0" in finding["next"]


@pytest.mark.parametrize("flag", ["--good=2.1", "--bad=2.1", "--find=fix", "--metric=loss"])
def test_one_build_takes_no_flag_of_a_range(site, flag):
    site.write("bug.py", WRONG)
    done = site.bisect("start", "bug.py", "--torch", "2.1.0", flag, code=2)
    assert f"{flag.partition('=')[0]} is for a search of several" in done.stderr
