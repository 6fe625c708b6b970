"""`--patch`: which diffs apply to a build's files, and why the others are refused."""

import re
import subprocess
from dataclasses import replace

import pytest

from torchbisect.builds.patching import RefusedError, UserPatch
from torchbisect.git.opening import Repositories
from torchbisect.model.builds import Build
from torchbisect.model.errors import UsageError
from torchbisect.model.options import SearchOptions, Settings
from torchbisect_workers.blobs import Blobs

BUILD = Build("release", "2.9.0", "2.9.0", "3.11")
OPS = "import math\n\n\ndef scale(x):\n    return x * 3\n\n\ndef shift(x):\n    return x + 1\n"
HUNK = "@@ -40,5 +40,5 @@\n \n def scale(x):\n"
HUNK += "-    return x * 3\n+    return x * 2\n \n \n"


def diff(path="torch/ops.py", hunk=HUNK):
    return f"diff --git a/{path} b/{path}\n--- a/{path}\n+++ b/{path}\n{hunk}"


@pytest.fixture
def laid(tmp_path):
    (tmp_path / "site/torch").mkdir(parents=True)
    (tmp_path / "site/torch/ops.py").write_text(OPS)

    def laid(text, encoding="utf-8", repositories=None):
        (tmp_path / "a.diff").write_bytes(text.encode(encoding))
        patch = UserPatch.of(text if repositories else str(tmp_path / "a.diff"), repositories)
        if why := patch.objection():
            raise RefusedError(why)
        build = patch.over(BUILD, tmp_path / "site", tmp_path)
        assert (build.plain_label, build.is_patched) == ("2.9.0", True)
        assert (tmp_path / "site/torch/ops.py").read_text() == OPS
        return {n: b and Blobs(tmp_path).path(b).read_text() for n, b in build.overlay.files}

    return laid


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (diff() + diff("test/test_ops.py") + diff("docs/a.md") + diff(".github/a.yml"), "utf-8"),
        (diff().replace("\n", "\r\n"), "utf-16"),
        (re.sub(" [ab]/", " ", diff() + diff("test/t.py") + diff(".ci/t.sh")), "utf-8"),
        (diff().replace("-    return", "\x1b[31m-    return").replace(".py\n", ".py \n"), "utf-8"),
        (diff().replace(" \n", "\n"), "utf-8-sig"),
        (f"Subject: [PATCH] Mend it\n\n---\n```diff\n{diff()}```\n-- \n2.39", "utf-8"),
        (f"--- torch/ops.py\n+++ torch/ops.py\n{HUNK}", "utf-8"),
        (
            f"--- /site-packages/torch/ops.py~\t2026\n+++ /site-packages/torch/ops.py\n{HUNK}",
            "utf-8",
        ),
    ],
)
def test_a_diff_as_people_save_it(laid, text, encoding):
    assert laid(text, encoding) == {"torch/ops.py": OPS.replace("x * 3", "x * 2")}


def test_files_are_added_and_renamed(laid):
    moved = (
        "diff --git a/torch/ops.py b/torch/b.py\nrename from torch/ops.py\nrename to torch/b.py\n"
    )
    added = "diff --git a/torch/c.py b/torch/c.py\nnew file mode 100644\n"
    added += "--- /dev/null\n+++ b/torch/c.py\n@@ -0,0 +1 @@\n+C = 1\n"
    assert laid(moved + added) == {"torch/b.py": OPS, "torch/c.py": "C = 1\n", "torch/ops.py": None}


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (diff() + diff("aten/src/Add.cpp"), "native code.*aten/src/Add.cpp"),
        (diff("torch/csrc/Module.cpp"), "native code.*Module.cpp"),
        (diff("numpy/core.py"), "leaves torch's packages: numpy/core.py"),
        (diff("torch/../../test/a.md"), "leaves torch's packages"),
        (diff(hunk=HUNK.replace("x * 3", "x * 9")), "does not apply: torch/ops.py at line 40"),
        (diff(hunk=HUNK.replace("def scale", "def only_on_main")), "does not apply"),
        (diff("torch/later.py"), "torch/later.py: No such file"),
        (diff(hunk=HUNK.replace("x * 3", "x * 4").replace("x * 2", "x * 3")), "already"),
    ],
)
def test_what_is_refused_for_a_build(laid, text, said):
    with pytest.raises(RefusedError, match=said):
        laid(text)


@pytest.mark.parametrize(
    ("text", "said"), [("hello", "no diff"), (diff("test/a.py"), "only tests")]
)
def test_what_is_no_patch(laid, text, said):
    with pytest.raises(UsageError, match=said):
        laid(text)


def test_a_commit(laid, tmp_path):
    def commit(files):
        for name, text in files.items():
            (tmp_path / "repo" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "repo" / name).write_text(text)
        who = ("-c", "user.name=a", "-c", "user.email=a@example.org")
        for words in (["init", "-q"], ["add", "."], [*who, "commit", "-qm", "A change"]):
            subprocess.run(["git", *words], cwd=tmp_path / "repo", check=True)

    commit({"torch/ops.py": f"# newer\n{OPS}"})
    commit({"torch/ops.py": f"# newer\n{OPS}".replace("+ 1", "+ 2"), "test/a.py": "b"})
    settings = replace(Settings(tmp_path, tmp_path), torch_repo=str(tmp_path / "repo"))
    repositories = Repositories(settings, SearchOptions(), None)
    assert laid("HEAD", repositories=repositories) == {"torch/ops.py": OPS.replace("+ 1", "+ 2")}
    with pytest.raises(UsageError, match="is no file, and no commit"):
        laid("typo.diff", repositories=repositories)
