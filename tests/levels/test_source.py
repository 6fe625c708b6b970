"""Source builds, with real git, uv and a C compiler."""

import shutil
import zipfile
from dataclasses import replace

import psutil
import pytest

from standins import native, wheels
from standins.git_server import GitServer
from standins.repo import History, Submodule
from standins.site import Site
from torchbisect_workers.blobs import Blobs
from torchbisect_workers.errors import InfraError, UntestableError
from torchbisect_workers.git import Remote
from torchbisect_workers.source import BuildOrder, build_wheel

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
BY_HAND = "python backend.py {out}"


@pytest.fixture
def history(tmp_path):
    with Site(tmp_path) as site, site.entered():
        yield History(tmp_path / "pytorch", native.torch_sources())


def build(history, **changes):
    """The wheel's files and the build's log."""
    cache = history.path.parent / "cache"
    remote, commit = Remote(str(history.path)), history.tips["main"]
    order = replace(BuildOrder("torch", remote, commit, wheels.PYTHON, "cpu", None, 120), **changes)
    wheel = build_wheel(cache, order)
    with zipfile.ZipFile(Blobs(cache).path(wheel.sha256)) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    return files, next(cache.glob(f"source/*/logs/{commit}*.log")).read_text()


def test_builds_are_incremental_and_go_on_past_one_that_fails(history):
    history.land("Add", {"torch/gone.py": ""})
    files, log = build(history)
    assert {"torch/_C.so", "torch/gone.py"} <= set(files)
    assert "compiling torch/csrc/module.c" in log
    history.land("Typo", native.kernel("oops"))
    with pytest.raises(UntestableError, match=r"does not build \(log: .*\.log\)"):
        build(history)
    history.land("Mend", {**native.kernel("43"), "torch/gone.py": None})
    files, log = build(history)
    assert "torch/gone.py" not in files
    assert "compiling torch/csrc/kernel.c" in log
    assert "module.c" not in log


def test_submodules_follow_the_commit(history, tmp_path):
    library = History(tmp_path / "library", {"data.txt": "one"})
    modules = '[submodule "library"]\npath = torch/library\nurl = ../library\n'
    for content in ("two", "three"):
        pinned = Submodule(library.commit("Change", {"data.txt": content}))
        history.land("Update", {".gitmodules": modules, "torch/library": pinned})
        assert build(history, command=BY_HAND)[0]["torch/library/data.txt"] == content.encode()
    # An undo moves it back, and replaces files, for one build only.
    undo = (("torch/library", library.parent(library.tips["main"])), ("torch/back.py", b"#"))
    files, _ = build(history, command=BY_HAND, files=undo)
    assert (files["torch/library/data.txt"], files["torch/back.py"]) == (b"two", b"#")
    assert "torch/back.py" not in build(history, command=BY_HAND)[0]


def test_a_command_gets_build_settings_and_no_secret(history, tmp_path, monkeypatch):
    (tmp_path / "ccache").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.setenv("HF_TOKEN", "token-of-the-user")
    monkeypatch.setenv("MAX_JOBS", "7")
    with GitServer(history.path, ("me", "their-password")) as server:
        remote = Remote(server.url(server.auth))
        _, log = build(history, remote=remote, command="env && python backend.py dist")
    assert {"MAX_JOBS=7", "USE_CUDA=0", "CMAKE_CXX_COMPILER_LAUNCHER=ccache"} <= set(log.split())
    config = next(tmp_path.glob("cache/source/*/checkout/.git/config")).read_text()
    for secret in ("token-of-the-user", "their-password", "Authorization"):
        assert secret not in log + config


def test_a_build_that_hangs_is_ended(history, tmp_path):
    build(history, command=(command := f"test -e {tmp_path}/hang && sleep 987; {BY_HAND}"))
    (tmp_path / "hang").touch()
    with pytest.raises(UntestableError, match="within 2 s"):
        build(history, command=command, timeout=2)
    lines = [process.info["cmdline"] for process in psutil.process_iter(["cmdline"])]
    assert ["sleep", "987"] not in lines


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"command": "true"}, "left no wheel"), ({"remote": Remote("/no/such")}, "Every node")],
)
def test_trouble_that_every_commit_would_have_is_not_the_commits(history, changes, message):
    with pytest.raises(InfraError, match=message) as caught:
        build(history, **changes)
    assert not isinstance(caught.value, UntestableError)
