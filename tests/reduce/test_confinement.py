"""What a cut script may do, under each of the kernel's two ways to forbid the rest."""

import json
import subprocess
import sys

import pytest

from torchbisect_workers.inside.confinement import command_of
from torchbisect_workers.inside.protocol import SKIP_CODE

START = """
import sys
from torchbisect_workers.inside import confinement
if sys.argv[1] == "mounts":
    confinement._landlock = lambda writable: False
confinement.install("../limits")
exec(compile(sys.argv[2], "script", "exec"))
"""
NATIVE = "import ctypes; assert ctypes.CDLL(None).creat(b'../outside/data', 0o600) == -1"
KNOWN = ["sh", "-c", "echo lost > ../outside/data"]


@pytest.fixture(params=["landlock", "mounts"])
def confined(request, tmp_path):
    own, outside = tmp_path / "own", tmp_path / "outside"
    for folder in (own / "shared", outside):
        folder.mkdir(parents=True)
    (outside / "data").write_text("kept")
    (own / "link").symlink_to(outside)
    limits = {"script": "script", "own": [str(own)], "shared": [str(own / "shared")], "caches": []}
    limits |= {"temporary": str(own), "programs": [command_of(KNOWN)]}
    limits |= {"unreadable": [str(tmp_path / "rows.csv")], "unset": ["HOME"]}
    (tmp_path / "rows.csv").touch()
    (tmp_path / "limits").write_text(json.dumps(limits))

    def run(code):
        words = [sys.executable, "-B", "-c", START, request.param, f"import os, shutil\n{code}"]
        done = subprocess.run(words, cwd=own, capture_output=True, text=True)
        if "unconfined" in done.stderr:
            pytest.skip(f"this system has no {request.param}")
        assert [(p.name, p.read_text()) for p in outside.iterdir()] == [("data", "kept")]
        return done.returncode

    return run


@pytest.mark.parametrize(
    "code",
    [
        "shutil.rmtree('../outside', ignore_errors=True)",
        "try: open('link/data', 'w')\nexcept BaseException: pass",
        "os.rename('../outside/data', 'mine')",
        "os.chmod('../outside/data', 0)",
        "open('shared/new', 'w')",
        "shutil.rmtree('.', ignore_errors=True)",
        "open('../rows.csv')",
        "os.system('true')",
        "import subprocess; subprocess.run(['sh', '-c', 'echo'])",
    ],
)
def test_an_attempt_ends_the_script_even_if_it_would_catch_the_error(confined, code):
    assert confined(code) == SKIP_CODE


def test_native_code_and_known_programs_cannot_write_outside_either(confined):
    assert confined(f"{NATIVE}\nimport subprocess; assert subprocess.run({KNOWN}).returncode") == 0


def test_it_may_read_other_files_and_write_in_its_own_folder(confined):
    code = """import tempfile; assert 'HOME' not in os.environ
os.makedirs('a/b'); os.makedirs('../outside', exist_ok=True)
open('a/b/c', 'w').write(open('../outside/data').read()); os.rename('a/b/c', 'a/c')
tempfile.mkstemp(); open(os.devnull, 'w'); shutil.rmtree('a')"""
    assert confined(code) == 0
