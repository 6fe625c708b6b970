"""Edits of a copy of torch, and the ages that `logs --prune` takes."""

import base64
import hashlib
import os
import shutil
import subprocess

import pytest

from torchbisect.builds.hand_edits import diff_of_edits
from torchbisect.builds.patching import UserPatch
from torchbisect.plumbing import durations

FILES = {"a.py": b"x = 1\n", "lib/k.so": b"\0\1", "include/k.h": b"// \xe9\n", "gone.json": b"{}"}


def install(site, version):
    rows = []
    for name, data in FILES.items():
        (site / "torch" / name).parent.mkdir(parents=True, exist_ok=True)
        (site / "torch" / name).write_bytes(data)
        digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
        rows.append(f"torch/{name},sha256={digest},{len(data)}\n")
    (site / f"torch-{version}.dist-info").mkdir()
    (site / f"torch-{version}.dist-info/RECORD").write_text("".join([*rows, f"{version},,\n"]))
    return site


def contents(site):
    paths = (path for path in (site / "torch").rglob("*") if path.is_file())
    return {str(path.relative_to(site)): path.read_bytes() for path in paths}


def test_the_diff_makes_every_kind_of_edit_again(tmp_path):
    original = install(tmp_path / "original", "2.1")
    copy = shutil.copytree(original, tmp_path / "copy")
    assert diff_of_edits(original, copy) == b""
    (copy / "torch/gone.json").unlink()
    (copy / "torch/link.py").symlink_to("a.py")
    edits = {
        "lib/k.so": b"\0\2\3",
        "include/k.h": b"// \xe8\r\n",
        "version.py": b"",
        "n w.cu": b"k",
    }
    for name, data in edits.items():
        (copy / "torch" / name).write_bytes(data)
    (kept := tmp_path / "kept.diff").write_bytes(diff_of_edits(original, copy))
    names = {f"torch/{name}" for name in (*edits, "gone.json", "link.py")}
    assert set(UserPatch.of(str(kept), None).files) == names
    subprocess.run(["git", "apply", kept], cwd=original, check=True)
    assert contents(original) == contents(copy)


@pytest.mark.parametrize("is_original_known", [True, False])
def test_an_edit_that_keeps_size_and_mtime_is_kept(tmp_path, is_original_known):
    original = install(tmp_path / "original", "2.1")
    os.utime(original / "torch/a.py", (1, 1))
    copy = shutil.copytree(original, tmp_path / "copy")
    copied_ns = (copy / "torch/a.py").stat().st_ctime_ns
    (copy / "torch/a.py").write_text("x = 5\n")
    os.utime(copy / "torch/a.py", (1, 1))
    diff = diff_of_edits(original if is_original_known else None, copy, copied_ns)
    assert diff.count(b"diff --git") == 1 and b"+x = 5\n" in diff


def test_after_another_torch_was_installed_only_the_edited_files_are_kept(tmp_path):
    original, copy = install(tmp_path / "original", "2.1"), install(tmp_path / "copy", "2.2")
    (copy / "torch/a.py").write_text("x = 22\n")
    diff = diff_of_edits(original, copy)
    assert diff.count(b"diff --git") == 1 and b"+x = 22\n" in diff


@pytest.mark.parametrize(
    "age", ["30", "+30", "+30d", "-1d", "1e3", "1_0", "1h30", " 7 ", "6M", "2m"]
)
def test_an_age_needs_a_unit_and_no_sign(age):
    assert durations.parse(age, strict=True) is None
    assert durations.parse("1d 12h", strict=True) == 129_600
    assert durations.parse("45min", strict=True) == 2700
