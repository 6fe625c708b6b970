"""`rev:` sides, with real git, uv and Ray, and stand-in wheels."""

import pytest

from standins import native
from standins.repo import History, Submodule, git

TRAIN = "import torch, model\nassert model.rate() < 5, 'diverged'\n"
MODEL = "def rate():\n    return {rate}\n" + "\n" * 9 + "NAME = {name!r}\n"
GOOD = {"train.py": TRAIN, "model.py": MODEL.format(rate=1, name="a")}
ENDS = ("--good", "rev:v1", "--bad", "rev:main")


def tidy(history, count):
    for _ in range(count):
        history.commit("Tidy", {"notes.md": str(len(history.subjects))})


def broken(history):
    """The commit that raises the rate, among others that do nothing."""
    tidy(history, 2)
    change = {"model.py": MODEL.format(rate=9, name="b"), "notes.md": "Faster"}
    bad = history.commit("Raise the rate", change)
    tidy(history, 2)
    history.check_out()
    return bad


def every_file(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_commit_its_hunk_and_its_revert_with_the_checkout_untouched(laptop):
    site = laptop  # a cluster is not sent ignored files
    site.release("2.9.0")
    reads = "assert open('data/set.csv').read() == '1,2'\nopen('model.py', 'a').write('# ran')\n"
    history = History(site.folder, {**GOOD, "train.py": reads + TRAIN, ".gitignore": "data/\n"})
    history.tag("v1")
    bad = broken(history)
    site.write("data/set.csv", "1,2")
    site.write("notes.md", "stashed")
    git(site.folder, "-c", "user.name=a", "-c", "user.email=a@example.com", "stash")
    site.write("notes.md", "staged")
    git(site.folder, "add", "notes.md")
    before = every_file(site.folder)

    run = site.json("start", "train.py", *ENDS, code=0)
    (finding,) = run["findings"]
    assert (finding["cause"], finding["culprit"]["commit"]) == ("project", bad)
    assert "return 9" in finding["culprit"]["diff"] and "NAME" not in finding["culprit"]["diff"]
    (workaround,) = finding["workarounds"]
    assert workaround["text"] == f"git revert {bad[:12]}, keeping the newer notes.md"
    assert every_file(site.folder) == before
    assert len(list(site.cache.glob("envs/*/pyvenv.cfg"))) == 1

    for form in ("table", "markdown", "html"):
        assert bad[:9] in site.here("show", run["id"], "--format", form)
    assert "diverged" in site.here("logs", run["id"], "--diff")
    assert (
        "return 1" in site.bisect("shell", run["id"], "--side=good", input="cat model.py\n").stdout
    )


def test_uncommitted_changes_are_the_last_step(site, project):
    history = project(GOOD)
    tidy(history, 2)
    history.check_out()
    git(site.folder, "update-index", "--skip-worktree", "model.py")  # so git does not see it
    site.write("model.py", MODEL.format(rate=9, name="b"))
    (finding,) = site.json("start", "train.py", "--good", "rev:v1", "--bad", "rev:.")["findings"]
    assert (finding["after"], finding["culprit"]["commit"]) == ("working-tree", None)
    assert "return 9" in finding["culprit"]["diff"]


def test_a_new_test_is_laid_over_each_revision_from_a_date_on(site, project):
    site.offer_pytest()
    history = project({**GOOD, "test_model.py": "def test_rate_of_old():\n    pass\n"})
    history.committed += 86400 * 3
    bad = broken(history)
    site.write("test_model.py", "import model\ndef test_rate():\n    assert model.rate() < 5\n")
    sides = ("--good", "2025-06-16", "--bad", "rev:main", "--with", "pytest")
    (finding,) = site.json("start", *sides, "--", "pytest", "test_model.py::test_rate")["findings"]
    assert finding["culprit"]["commit"] == bad
    assert finding["tests"] == ["test_model.py::test_rate"]
    assert any("test_model.py" in note and "laid over" in note for note in finding["notes"])


def test_each_revision_has_its_own_submodule_and_lacks_later_files(site, project):
    inner = History(site.folder / "kit", {"__init__.py": "RATE = 1\n"})
    old, new = inner.tips["main"], inner.commit("Raise it", {"__init__.py": "RATE = 9\n"})
    inner.check_out()
    script = "import os, kit\nassert os.path.exists('old.txt') != os.path.exists('new.txt')\n"
    history = project(
        {
            "train.py": script + "assert kit.RATE < 5, 'diverged'\n",
            "old.txt": "",
            "kit": Submodule(old),
            ".gitmodules": '[submodule "kit"]\npath = kit\nurl = ./kit\n',
        }
    )
    history.commit("Rename", {"old.txt": None, "new.txt": ""})
    bad = history.commit("Move the submodule", {"kit": Submodule(new)})
    tidy(history, 1)
    history.check_out()
    (finding,) = site.json("start", "train.py", *ENDS, code=0)["findings"]
    assert (finding["culprit"]["commit"], finding["culprit"]["files"]) == (bad, ["kit/__init__.py"])


def test_a_metric_of_a_revision(site, project):
    script = "import model\nprint(f'BISECT_METRIC loss={model.rate()}')\n"
    bad = broken(project({**GOOD, "train.py": script}))
    (finding,) = site.json("start", "train.py", *ENDS, "--metric", "loss", code=0)["findings"]
    assert finding["culprit"]["commit"] == bad


def test_diverge_runs_each_side_with_its_own_files(site, project, tmp_path):
    script = f"import model\nprint(model.rate(), file=open({str(tmp_path / 'seen')!r}, 'a'))\n"
    history = project({**GOOD, "train.py": script})
    good = history.tips["main"]
    broken(history)
    (finding,) = site.json("diverge", "train.py", *ENDS)["findings"]
    assert (finding["before"], finding["after"]) == (good, history.tips["main"])
    assert set((tmp_path / "seen").read_text().split()) == {"1", "9"}


def test_a_scheduled_run_finds_the_commit_when_torch_has_not_moved(site, project):
    config = "torch: [2.9.0]\nrepros:\n  train: {script: train.py}\n"
    history = project({**GOOD, "matrix.yaml": config})
    history.check_out()
    site.json("run", "--bisect", code=0)
    bad = broken(history)
    run = site.json("run", "--bisect", code=1)
    assert [each["culprit"]["commit"] for each in run["findings"]] == [bad]
    assert bad[:9] in site.here("show", run["id"], "--format", "markdown")
    assert bad[:9] in site.here("history")
    assert bad[:9] in site.here("comment", "--pr", "1", "--dry-run")


def test_each_commit_of_a_package_runs_its_own_script(site, project):
    history = project({**native.package_sources("kit"), "train.py": "import kit\n"})
    tidy(history, 1)
    bad = history.commit("Train harder", {"train.py": "import kit\nraise ValueError('nan')\n"})
    tidy(history, 1)
    history.check_out()
    words = ("--package", "kit", "--package-repo", ".", "--torch", "2.9.0")
    run = site.json("start", "train.py", *words, "--good", "v1", "--bad", "main", code=0)
    assert run["findings"][0]["culprit"]["commit"] == bad


@pytest.mark.parametrize(
    ("sides", "told"),
    [
        (("rev:v9", "rev:main"), "v9"),
        (("rev:main", "rev:HEAD"), "same"),
        (("2.9.0", "rev:main"), "is a torch build"),
        (("gone.txt", "rev:main"), "gone.txt does not exist"),
    ],
)
def test_sides_that_cannot_be_searched(site, project, sides, told):
    project(GOOD).check_out()
    assert (
        told
        in site.bisect("start", "train.py", "--good", sides[0], "--bad", sides[1], code=2).stderr
    )
