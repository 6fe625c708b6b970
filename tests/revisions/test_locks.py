"""Locks as sides, and commits that move pins, with real git, uv and Ray, and stand-in wheels."""

import pytest

from standins import native, projects

TRAIN = "import torch, kit.core\nassert kit.core.rate() < 5, 'diverged'\n"
CORE = "def rate():\n    return {rate}\n" + "\n" * 9 + "NAME = {name!r}\n"
LOCKS = ("--good", "old.txt", "--bad", "new.txt")
ENDS = ("--good", "rev:v1", "--bad", "rev:main")


def publish(site):
    """kit breaks in 1.2, and from 1.1 on it needs hub 2."""
    for minor in range(4):
        core = CORE.format(rate=1 if minor < 2 else 9, name=minor)
        site.package("kit", f"1.{minor}", {"kit/core.py": core}, ["hub>=2" if minor else "hub<2"])
    for name in ("hub", "plots", "rich"):
        site.package(name, "1.0")
        site.package(name, "2.0")


def lock(kit, others, torch="2.9.0+cpu"):
    return f"torch=={torch}\nkit=={kit}\n" + "".join(
        f"{n}=={others}\n" for n in ("hub", "plots", "rich")
    )


def test_the_package_its_first_bad_release_its_lines_and_a_pin(site):
    site.release("2.9.0")
    publish(site)
    site.write("train.py", TRAIN)
    site.write(
        "old.txt", (lock("1.0", "1.0") + "private==3.1\n").replace("\n", "\r\n").encode("utf-16")
    )
    site.write("new.txt", lock("1.3", "2.0").replace("rich==2.0", "rich==3.0"))
    (finding,) = site.json("start", "train.py", *LOCKS, code=0)["findings"]
    assert [finding[key] for key in ("package", "before", "after")] == ["kit", "1.1", "1.2"]
    assert "return 9" in finding["culprit"]["diff"] and "NAME" not in finding["culprit"]["diff"]
    assert [each["text"] for each in finding["workarounds"]] == ["kit==1.1"]
    notes = " ".join(finding["notes"])
    assert "`private==3.1` cannot be honoured" in notes and "rich==1.0 took its place" in notes


def test_locks_are_sides_for_a_metric_a_test_and_diverge(site):
    site.release("2.9.0")
    site.offer_pytest()
    publish(site)
    site.write("old.txt", lock("1.1", "2.0"))
    site.write("new.txt", lock("1.2", "2.0"))
    site.write("train.py", "import kit.core\nprint(f'BISECT_METRIC loss={kit.core.rate()}')\n")
    site.write("test_kit.py", "import kit.core\ndef test_rate():\n    assert kit.core.rate() < 5\n")
    for words in (
        ("train.py", "--metric", "loss"),
        ("--with=pytest", "--", "pytest", "test_kit.py"),
    ):
        (finding,) = site.json("start", *LOCKS, "--depth", "release", *words, code=0)["findings"]
        assert (finding["package"], finding["after"]) == ("kit", "1.2")
    (finding,) = site.json("diverge", "train.py", *LOCKS)["findings"]
    assert (finding["before"], finding["after"]) == ("old.txt", "new.txt")


def test_a_freeze_that_names_a_commit_of_the_project_runs_that_commit(site, project):
    history = project({**native.package_sources("own"), "train.py": "import torch\n"})
    good = history.tips["main"]
    bad = history.commit("Break", {"train.py": "raise ValueError('nan')\n"})
    history.commit("Tidy", {"notes.md": "a"})
    history.check_out()
    site.write("old.txt", f"torch==2.9.0\n-e git+https://example.com/own.git@{good}#egg=own\n")
    site.write("new.txt", "torch==2.9.0\n-e .\n")
    (finding,) = site.json("start", "train.py", *LOCKS, code=0)["findings"]
    assert finding["culprit"]["commit"] == bad


def test_a_commit_that_only_moves_pins_leads_to_the_package(site, project):
    publish(site)
    history = project({"train.py": TRAIN, "requirements.txt": lock("1.0", "1.0")})
    history.commit("Tidy", {"notes.md": "a"})
    bad = history.commit("Upgrade", {"requirements.txt": lock("1.3", "2.0")})
    history.commit("Tidy", {"notes.md": "b"})
    history.check_out()
    commit, package = site.json("start", "train.py", *ENDS, code=0)["findings"]
    assert (commit["culprit"]["commit"], commit["package"]) == (bad, "kit")
    assert commit["related"] == [{"how": "moves", "package": "kit", "at": "1.2"}]
    assert package["related"] == [{"how": "moved_by", "package": None, "at": bad}]


def test_a_new_call_and_a_new_torch_are_named_together(site, project):
    for version, rate in (("2.8.0", 1), ("2.9.0", 9), ("2.10.0", 9)):
        site.release(version, {"torch/ops.py": f"def rate():\n    return {rate}\n"})
    history = project({"train.py": "import torch\n", "requirements.txt": "torch==2.8.0\n"}, False)
    call = history.commit(
        "Call it", {"train.py": "import torch.ops\nassert torch.ops.rate() < 5\n"}
    )
    history.commit("Upgrade", {"requirements.txt": "torch==2.10.0\n"})
    history.check_out()
    findings = site.json("start", "train.py", *ENDS, code=0)["findings"]
    (of_torch,) = (each for each in findings if each["after"] == "2.9.0")
    assert (of_torch["cause"], of_torch["culprit"]["files"]) == ("torch", ["torch/ops.py"])
    assert {"how": "together", "package": None, "at": call} in of_torch["related"]


def test_an_old_revision_without_pins_gets_the_packages_of_its_day(site, project):
    site.release("2.9.0", uploaded="2025-01-01")
    for minor, day in enumerate(["2025-01-01", "2025-08-01", "2025-09-01"]):
        core = CORE.format(rate=9 if minor else 1, name=minor)
        site.package("kit", f"1.{minor}", {"kit/core.py": core}, uploaded=day)
    history = project({"train.py": TRAIN, "requirements.txt": "kit\n"}, False)
    history.commit("Tidy", {"notes.md": "a"})
    history.check_out()
    (finding,) = site.json("start", "train.py", *ENDS, code=0)["findings"]
    assert [finding[key] for key in ("package", "before", "after")] == ["kit", "1.0", "1.1"]


def test_a_scheduled_run_finds_the_package_that_moved_overnight(site):
    site.release("2.9.0")
    site.package("kit", "1.0", {"kit/core.py": CORE.format(rate=1, name=0)})
    site.write("train.py", TRAIN)
    site.write(
        "matrix.yaml", "torch: [2.9.0]\nrepros:\n  train: {script: train.py, requires: [kit]}"
    )
    site.json("run", "--bisect", code=0)
    for minor in (1, 2):
        site.package("kit", f"1.{minor}", {"kit/core.py": CORE.format(rate=9, name=minor)})
    (finding,) = site.json("run", "--bisect", "--relock", code=1)["findings"]
    assert [finding[key] for key in ("package", "before", "after")] == ["kit", "1.0", "1.1"]


@pytest.mark.parametrize("seed", [*range(6), 289])
def test_generated_histories_of_commits_pins_and_torch(seed):
    verdict = projects.verdict(seed)
    assert (verdict.answered, verdict.innocent, verdict.unfit_mixes) == (True, (), 0)
