"""Each probe starts from the user's folder as it was, whether that is mounted or copied."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest

from torchbisect_workers.errors import UntestableError
from torchbisect_workers.folders import Folders, opened
from torchbisect_workers.launch import probe

HEAD = "import ctypes, os, pathlib, shutil, time, torch\nHERE = pathlib.Path(__file__).parent\n"
WRECKS = """
assert sorted(os.listdir("ckpt")) == ["1.pt"] and open("ckpt/1.pt").read() == "old"
assert open("data/a.txt").read() == "a" and not os.path.exists(HERE / "done")
assert open("../beside.txt").read() == "b" == open("link").read()
libc = ctypes.CDLL(None)  # as `torch.save` writes
libc.write(libc.open(b"ckpt/1.pt", os.O_WRONLY | os.O_TRUNC), b"new", 3)
open("latest", "a").write("er")
(HERE / "done").write_text("1")
os.chmod("ckpt", 0o555)
shutil.rmtree("data")
os.mkdir("data")
assert open("ckpt/1.pt").read() == "newer" and not os.listdir("data")
"""


@pytest.fixture(params=["mounted", "copied"])
def node(request, node, monkeypatch):
    if request.param == "copied":
        monkeypatch.setattr(probe, "can_mount", lambda *_: False)
    node.is_copied = request.param == "copied"
    node.write("ckpt/1.pt", "old")
    node.write("data/a.txt", "a")
    node.write("../beside.txt", "b")
    (node.root / "link").symlink_to("../beside.txt")
    (node.root / "latest").symlink_to(node.root / "ckpt/1.pt")
    return node


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_text() for path in files}


def test_what_a_probe_writes_lands_with_its_logs_and_nowhere_else(node, is_warm):
    node.write("repro.py", HEAD + WRECKS)
    before = contents(node.root)
    for _ in range(2):
        assert node.run(HEAD + WRECKS, warm=is_warm).status == "pass", node.log()
        assert node.end.launcher == ("warm" if is_warm else "cold")
        assert contents(node.folder / "files") == {"ckpt/1.pt": "newer", "done": "1"}
        assert contents(node.root) == before


def test_a_probes_ranks_and_steps_share_its_folder(node, is_warm):
    meets = """
open(f"rank{os.environ['RANK']}", "w").close()
while not all(os.path.exists(f"rank{n}") for n in range(3)): time.sleep(0.01)
"""
    assert node.run(HEAD + meets, ranks=3, warm=is_warm, timeout=30).status == "pass"
    assert node.command(f"touch '{node.root}/first'\ntest -e first").status == "pass"
    assert not {"first", "rank0", "rank2"} & {*os.listdir(node.root)}


def test_probes_at_the_same_time_do_not_see_each_other(node):
    source = f"""{HEAD}
open("model.pt", "x").write(str(os.getpid()))
meeting = pathlib.Path({str(node.cache)!r})
(meeting / f"ready{{os.getpid()}}").touch()
while len(list(meeting.glob("ready*"))) < 2: time.sleep(0.01)
assert open("model.pt").read() == str(os.getpid())
"""
    launches = [node.launch(source, timeout=30) for _ in range(2)]
    with ThreadPoolExecutor(2) as pool:
        ends = list(pool.map(lambda launch: launch.run(), launches))
    assert [rank.code for end in ends for rank in end.ranks] == [0, 0]


def test_a_folder_that_was_there_can_be_renamed(node):
    assert node.run(HEAD + "os.rename('ckpt', 'ckpt.old')").status == "pass"
    assert contents(node.root / "ckpt") == {"1.pt": "old"}


def test_download_caches_and_the_tools_own_cache_stay_shared_inside_the_folder(node):
    node.cache = node.root / ".torchbisect"
    (node.root / "hub").mkdir()
    source = HEAD + "print(os.listdir('hub')); open('hub/weights', 'w').close()"
    said = []
    for _ in range(2):
        node.run(source, variables={"HF_HOME": "hub"})
        said.append(node.log())
    assert said == ["[]\n", "['weights']\n"]


def test_a_traceback_names_the_users_own_file(node):
    [signature] = node.run(HEAD + "{}[1]").signatures
    assert f'File "{node.root}/repro.py"' in signature.traceback


def test_a_file_that_passes_from_probe_to_probe_outside_the_folder_is_named(node, tmp_path):
    saved = tmp_path / "scratch" / "last.pt"
    source = f"""{HEAD}
saved = pathlib.Path({str(saved)!r})
saved.parent.mkdir(exist_ok=True)
saved.read_text() if saved.exists() else (time.sleep(0.02), saved.write_text("1"))
open("own.txt", "w").write(open({str(tmp_path / "beside.txt")!r}).read())
time.sleep(0.02)
"""
    ends = [node.launch(source).run() for _ in range(2)]
    seen = [(end.read_outside, end.left_outside) for end in ends]
    assert seen == [("", str(saved)), (str(saved), "")]


def test_removing_a_folder_is_not_reading_it(node, tmp_path):
    """A warm fork does so at exit, with each temporary folder that its parent's imports made."""
    source = f"""{HEAD}
import shutil
made = pathlib.Path({str(tmp_path / "made")!r})
shutil.rmtree(made) if made.exists() else (time.sleep(0.02), made.mkdir(), time.sleep(0.02))
"""
    ends = [node.launch(source).run() for _ in range(2)]
    seen = [(end.read_outside, end.left_outside) for end in ends]
    assert seen == [("", str(tmp_path / "made")), ("", "")]


def test_a_temporary_file_without_a_name_is_not_left(node, tmp_path):
    shared = tmp_path / "shared"
    shared.mkdir()
    source = f"""{HEAD}
import tempfile
time.sleep(0.02)
tempfile.TemporaryFile(dir={str(shared)!r}).close()
tempfile.NamedTemporaryFile(dir={str(shared)!r}).close()
"""
    assert node.launch(source).run().left_outside == ""


def test_no_other_way_to_the_folder_changes_it(node):
    node.write("where.txt", str(node.root / "ckpt/1.pt"))
    by_variable = HEAD + "open(os.environ['SAVE_TO'] + '/1.pt', 'w').write('new')"
    assert node.run(by_variable, shell={"SAVE_TO": str(node.root / "ckpt")}).status == "pass"
    by_file = HEAD + "open(open('where.txt').read(), 'w').write('new')"
    node.session = os.urandom(6).hex()  # a copy keeps the script that its command began with
    with pytest.raises(UntestableError, match="ckpt") if node.is_copied else nullcontext():
        node.run(by_file)
    assert contents(node.root / "ckpt") == {"1.pt": "old"}


def test_the_rest_of_the_checkout_is_the_probes_own_too(node):
    node.root = node.root / "scripts"
    node.write("../.git/HEAD", "")
    assert node.run(HEAD + "(HERE.parent / 'ckpt/1.pt').write_text('new')").status == "pass"
    assert contents(node.root.parent / "ckpt") == {"1.pt": "old"}
    assert contents(node.folder / "files") == {"ckpt/1.pt": "new"}


def test_a_mounted_folders_links_lead_to_the_probes_own_folders(node, tmp_path):
    (tmp_path / "scratch").mkdir()
    (node.root / "outputs").symlink_to(tmp_path / "scratch")
    end = node.launch(HEAD + "time.sleep(0.02); open('outputs/last.pt', 'w').close()").run()
    left = [str(path) for path in (tmp_path / "scratch").iterdir()]
    assert left == ([end.left_outside] if node.is_copied else [])


def test_a_copy_that_served_one_revision_is_not_taken_for_another(tmp_path):
    (top := tmp_path / "project").mkdir()
    (top / "new.py").touch()
    seen = []
    for hidden in ((), (top / "new.py",), ()):
        folders = Folders((top,), (), (), hidden, is_copied=True)
        with opened(folders, tmp_path, tmp_path, tmp_path / "work") as view:
            seen.append(os.listdir(view.inward(str(top))))
    assert seen == [["new.py"], [], ["new.py"]]
