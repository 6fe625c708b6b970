"""What a repro depends on, and when its hash changes."""

import os
import shutil

import pytest

from torchbisect import config
from torchbisect.config import limits
from torchbisect.model.options import Selection
from torchbisect.probes.repro_files import inputs_stamp

PROJECT = "command: x\nproject: ."


def inputs(folder, repro="script: a.py"):
    return folder.plan(repro).repro.inputs


def test_a_script_brings_the_local_modules_that_it_imports(folder):
    folder.write(
        "s/main.py",
        """
        import os, sys, pkg.used, importlib
        sys.path.insert(0, os.path.join(os.path.dirname(__file__), "..", "lib"))
        def later():
            from space import leaf
            import far
            importlib.import_module("dynamic")
        """,
    )
    folder.write("s/pkg/__init__.py", "from . import sibling")
    folder.write("s/pkg/used.py", "from .deep import thing\nimport main")
    folder.write("s/pkg/deep.py", "this is for a newer Python\nfrom last import (\n  one,\n)")
    plain = ["s/pkg/sibling.py", "s/space/leaf.py", "s/dynamic.py", "s/last.py", "lib/far.py"]
    for name in (*plain, "s/pkg/unused.py", "s/other.py"):
        folder.write(name, "")
    package = ["s/pkg/__init__.py", "s/pkg/used.py", "s/pkg/deep.py"]
    assert set(inputs(folder, "script: s/main.py").files) == {"s/main.py", *package, *plain}


def test_the_digest_follows_content_and_not_the_place(folder, monkeypatch, tmp_path):
    folder.write("a.py", "import helper")
    folder.write("helper.py", "x = 1")
    before = inputs(folder).digest
    copy = shutil.copytree(folder.path, tmp_path / "else" / "where")
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "empty")
    [plan] = folder.plans(repros=(str(copy / "a.py"),))
    assert (plan.repro.inputs.digest, plan.repro.inputs.root) == (before, tmp_path)
    monkeypatch.chdir(folder.path)
    folder.write("helper.py", "x = 2")
    assert inputs(folder).digest != before


def test_a_commands_inputs_count_as_declared_only_with_files_or_project(folder):
    for name in ("conf/x.toml", "conf/__pycache__/x.pyc", "d/1.json", "d/2.txt", "helper.py"):
        folder.write(name, "")
    folder.write("a.py", "import helper")
    bare = inputs(folder, "command: python a.py")
    assert bare.files == ("a.py", "helper.py")
    named = inputs(folder, "command: x\nfiles: [conf/, '**/*.json']")
    assert named.files == ("conf/x.toml", "d/1.json")


def test_a_checkout_is_what_git_tracks_or_would(folder):
    for name in ("pyproject.toml", "gone.py", "build/tracked.py"):
        folder.write(name, "")
    folder.write(".gitignore", "data/\n")
    for name in ("vendor/inner.py", "data/big.bin"):
        folder.write(name, "")
    folder.git("init", "-q")
    folder.git("add", "--", ".", ":!vendor")
    folder.git("commit", "-qm", "first")
    folder.git("init", "-q", "vendor")
    (folder.path / "gone.py").unlink()
    folder.write("new é.py", "")
    repro = folder.plan(PROJECT).repro
    tracked = {".gitignore", "a.py", "build/tracked.py", "pyproject.toml"}
    assert set(repro.inputs.files) == {*tracked, "new é.py", "vendor/inner.py"}
    assert repro.project_commit == folder.git("rev-parse", "HEAD")
    assert repro.project.install == "editable"


@pytest.mark.parametrize("in_git", [True, False])
def test_litter_does_not_change_a_projects_hash_and_an_edit_does(folder, monkeypatch, in_git):
    if in_git:
        folder.git("init", "-q")
    monkeypatch.setenv("TORCHBISECT_HOME", "store")
    before = folder.plan(PROJECT).repro.project
    litter = ["__pycache__/a.pyc", "src/p.egg-info/PKG-INFO", "build/lib/a.py", "train.log"]
    for name in (*litter, "env/pyvenv.cfg", "env/lib/x.py", "store/store.sqlite"):
        folder.write(name, "x")
    assert folder.plan(f"{PROJECT}\nknown: {{why: added}}").repro.project == before
    folder.write("a.py", "edited = True")
    assert folder.plan(PROJECT).repro.project != before


def test_too_much_data_in_a_project_is_refused_before_it_is_read(folder):
    os.truncate(folder.write("weights.bin", ""), limits.INPUT_BYTES + 1)
    assert "weights.bin. Keep data and checkpoints out" in folder.refusal(PROJECT)


def test_the_stamp_notices_edits_but_not_a_rewrite(folder):
    folder.write("a.py", "x = 1")
    found = inputs(folder)
    before = inputs_stamp(found)
    folder.write("a.py", "x = 1")
    assert inputs_stamp(found) == before
    folder.write("a.py", "x = 2")
    edited = inputs_stamp(found)
    (folder.path / "a.py").unlink()
    assert len({before, edited, inputs_stamp(found)}) == 3


def test_a_configs_name_is_the_same_in_every_clone(folder, tmp_path):
    folder.write("ci/matrix.yaml", "repros: {r: ../a.py}")
    folder.git("init", "-q")
    folder.git("add", ".")
    folder.git("commit", "-qm", "first")
    folder.git("clone", "-q", ".", str(tmp_path / "build-17"))
    names = {
        config.load(top / "ci/matrix.yaml").name for top in (folder.path, tmp_path / "build-17")
    }
    assert names == {"my project/ci/matrix.yaml"}
    folder.git("remote", "add", "origin", "https://me:secret@example.org/team/trainer.git")
    assert config.load(folder.path / "ci").name == "trainer/ci/matrix.yaml"


def test_requirements_come_from_pep_723_then_the_config_then_the_flag(folder):
    block = '# /// script\n# dependencies = [\n#   "torch>=2", "a", "B<1", "c",\n# ]\n# ///\n'
    folder.write("a.py", block.replace("\n", "\r\n").encode("utf-8-sig"))
    plan = folder.plan("script: a.py\nrequires: [b<2, c<2]", requirements=("c<3",))
    assert [each.spec for each in plan.repro.requires] == ["a", "b<2", "c<3"]
    folder.write("a.py", "\n# /// script\n# dependencies = [a]\n# ///\n")
    assert "a.py:2: the `/// script` block is not valid TOML" in folder.refusal("script: a.py")


def test_what_a_run_wrote_into_the_project_is_no_input_until_it_is_edited(folder, tmp_path):
    def run(*written):
        plans = config.plan(config.load(None), Selection(), tmp_path / "home")
        with config.noting_leftovers(tmp_path / "home", plans):
            for name, text in written:
                folder.write(name, text)
        return plans[0].repro.inputs.files

    folder.plan(PROJECT)
    assert run(("assets/vocab.json", "1")) == ("a.py",)
    assert run(("assets/vocab.json", "22"), ("mine.py", "")) == ("a.py",)
    assert run() == ("a.py", "mine.py")
    folder.write("assets/vocab.json", "edited")
    assert run() == run() == ("a.py", "assets/vocab.json", "mine.py")
