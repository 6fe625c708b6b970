"""From a finding to a fix, through the command line: shell, patch, logs and issue."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from standins.site import Site
from standins.terminal import Terminal
from torchbisect.probes import overlay_archive
from torchbisect_workers.blobs import Blobs

OPS = "def scale(x):\n    factor = {}\n    return x * factor\n"
REPRO = """
import os, sys, time, torch.ops, helper
print(time.strftime("%F %T"), __file__, object(), "rank", os.environ["RANK"])
torch.__version__ < "2.2" or print(f"[rank{os.environ['RANK']}]: it is off")
API_TOKEN = "written-in-the-script"
assert torch.ops.scale(1) == helper.WANTED or sys.argv[1] == "lax", "wrong scale, @someone"
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("fixing")) as site:
        for n in (1, 2):
            site.release(f"2.{n}.0", {"torch/ops.py": OPS.format(n + 1)})
        site.write("my bug.py", REPRO)
        site.write("helper.py", "WANTED = 2")
        words = ("start", "my bug.py", "--good=2.1", "--ranks=2", "--set=mode=strict,lax", "--json")
        site.run = json.loads(site.bisect(*words, "--", "{mode}", code=0).stdout)
        yield site


def shell(site, *words, code=0):
    return site.bisect("shell", site.run["id"], *words, code=code)


def cached_sources(site):
    return {path.read_text() for path in site.cache.glob("**/torch/ops.py")}


def test_a_command_runs_on_either_side_and_passes_on_its_exit_code(site):
    say = "import os, torch; print(torch.__version__, os.environ['BISECT_MODE'], os.getcwd())"
    good = shell(site, "--side=good", "--", "python", "-c", f"{say}; exit(7)", code=7)
    assert good.stdout.split(maxsplit=2) == ["2.1.0+cpu", "strict", f"{site.folder}\n"]
    assert re.search(r"launch +torchrun --nproc_per_node=2 .* 'my bug.py' strict", good.stderr)
    assert "wrong scale" in shell(site, "--", "repro", code=1).stderr
    shell(site, "--", "no-such-program", code=127)


def test_edits_reach_no_cached_file_and_are_kept_as_a_patch(site):
    site.bisect("env", "prune", "--all", code=0)
    edit = """import torch.ops as o, subprocess, sys
text = open(o.__file__).read()
open(o.__file__, "r+").write(text.replace("3", "2"))
subprocess.run(sys.argv[1:], check=True)"""
    prune = ("env", f"TORCHBISECT_CACHE={site.cache}", *site.program, "env", "prune", "--all")
    done = shell(site, "--", "python", "-c", edit, *prune)
    assert "Removed 0 environments" in done.stdout
    assert cached_sources(site) == {OPS.format(3)}
    kept = Path(re.search(r"--patch (.*)`", done.stderr)[1]).read_text()
    assert "-    factor = 3\n+    factor = 2\n" in kept
    assert not list(site.cache.glob("work/*"))


def test_edits_that_a_shell_could_not_keep_are_kept_by_the_next_one(site):
    kill = "echo tried > $(echo $VIRTUAL_ENV/lib/*/site-packages/torch)/notes.txt; kill -9 $PPID"
    shell(site, "--", "sh", "-c", kill, code=-9)
    no_git = {"GIT_PYTHON_GIT_EXECUTABLE": "no-such-git"}
    failed = site.bisect("shell", site.run["id"], "--", "true", env=no_git, code=0)
    assert "your edits of torch stay in" in failed.stderr
    done = shell(site, "--", "true")
    assert (
        "+tried\n"
        in Path(re.search(r"earlier shell are kept in (.*)\.", done.stderr)[1]).read_text()
    )
    assert not list(site.cache.glob("work/*"))


def test_a_debugger_stops_in_the_guilty_function_on_the_chosen_rank(site):
    words = [*site.program, *shlex.split(site.run["findings"][0]["next"][0])[1:], "--rank=1"]
    with Terminal(words, cwd="/", env={**site.variables, "SHELL": "bash"}) as terminal:
        terminal.until(r"\(torch 2.2.0\) \$ ")
        terminal.type("repro")
        assert "scale()" in terminal.until(r"\(Pdb\) ")
        terminal.type("__import__('time').sleep(1)")  # in which rank 0 fails
        terminal.type("print('rank', __import__('os').environ['RANK'] * 2)")
        terminal.until("rank 11")
        terminal.type("continue")
        terminal.until(r"\(torch 2.2.0\) \$ ")
        terminal.type("exit 5")
        assert terminal.process.wait(60) == 5


def test_ctrl_c_ends_only_the_repro_and_a_closed_terminal_loses_no_edit(site):
    words = [*site.program, "shell", site.run["id"]]
    before = set(site.home.glob("edits/*"))
    with Terminal(words, cwd="/", env={**site.variables, "SHELL": "bash"}) as terminal:
        terminal.until(r"\(torch 2.2.0\) \$ ")
        terminal.type("echo '# tried' >> $VIRTUAL_ENV/lib/*/site-packages/torch/ops.py")
        terminal.type("python -c 'print(6 * 7000); __import__(\"time\").sleep(600)'")
        terminal.until("42000")
        terminal.type("\x03")
        terminal.until("KeyboardInterrupt")
        terminal.type("echo $((6 * 8000))")
        terminal.until("48000")
    (kept,) = set(site.home.glob("edits/*")) - before
    assert "+# tried\n" in kept.read_text()
    assert not list(site.cache.glob("work/*"))


def test_the_findings_own_diff_mends_its_cell_and_leaves_no_history(site):
    show, _, run = site.run["findings"][0]["next"][1].partition(" && ")
    *words, _, file = shlex.split(show)[1:]
    site.write(file, site.bisect(*words, code=0).stdout)
    words = shlex.split(run)[1:]
    split = words.index("--")
    done = site.bisect(*words[:split], "--torch=2.1", "--json", *words[split:], code=3)
    results = [r for r in json.loads(done.stdout)["results"] if r["cell"] == {"mode": "strict"}]
    assert [(r["torch"][:11], r["status"], r["change"]) for r in results] == [
        ("2.2.0", "fail", "new"),
        ("2.2.0+patch", "pass", "fixed"),
        ("2.1.0", "pass", None),
        ("2.1.0+patch", "error", None),
    ]
    assert "already" in results[3]["reason"]
    assert "breaks nothing, fixes 1" in site.bisect(*words, code=0).stdout
    assert json.loads(site.here("show", "--json"))["results"][0]["change"] == "still"
    probe = Path(results[1]["log"]).name.partition("-")[0]
    shutil.rmtree(site.cache)
    site.bisect("shell", probe, "--", "repro", code=0)


def test_the_logs_differ_only_in_the_failure(site):
    lines = site.here("logs", site.run["id"], "--diff").splitlines()
    assert lines[:2] == ["--- good 2.1.0: rank0, rank1", "+++ bad 2.2.0: rank0, rank1"]
    assert {"+it is off", "+AssertionError: wrong scale, @someone"} <= set(lines)
    assert not [line for line in lines if re.match(r"-[^-]", line) or str(site.folder) in line]
    assert "+AssertionError: wrong scale" in site.here("show", site.run["id"], "--format=html")


def test_the_issue_holds_all_that_shows_the_failure_and_nothing_private(site, tmp_path):
    text = site.bisect("show", site.run["id"], "--format=issue", code=0).stdout
    heads = ["Describe the bug", "factor = 3", "Error logs", "PyTorch version: 2.2.0"]
    assert sorted(heads, key=text.index) == heads
    assert not re.search(rf"{site.folder.parent}|written-in-the|127.0.0.1:", text)
    assert "@" not in re.sub(r"(?s)```.*?```|`.*?`", "", text)
    assert "Not shown here: `helper.py`" in text and "WANTED = 2" not in text
    shutil.copy(site.folder / "helper.py", tmp_path)
    for name, source in re.findall(r"(?s)Save as `(.*?)`:\n\n```python\n(.*?)```", text):
        (tmp_path / name).write_text(source)
    commands = re.search(r"(?s)```sh\n(.*?)```", text)[1].splitlines()
    assert commands[1].startswith("pip install torch==2.2.0 numpy==")
    env = site.bisect("env", "path", "2.2.0", code=0).stdout.strip()
    line, path = (
        "\n".join(commands[2:]).replace("127.0.0.1", "127.0.0.1 --master_port=29741"),
        f"{env}/bin",
    )
    ran = subprocess.run(
        ["/bin/sh", "-c", line], cwd=tmp_path, env={"PATH": path}, capture_output=True, text=True
    )
    assert "wrong scale" in ran.stderr


def test_an_interpreter_that_was_edited_by_hand_has_a_label_of_its_own(site, tmp_path):
    env = site.bisect("env", "path", "2.2.0", code=0).stdout.strip()
    subprocess.run(["cp", "-a", env, tmp_path / "own"], check=True)

    def label():
        return site.json("versions", str(tmp_path / "own/bin/python"), code=0)["versions"][0][
            "torch"
        ]

    assert label() == "2.2.0"
    next(tmp_path.glob("own/lib/*/site-packages/torch/ops.py")).write_text(OPS.format(2))
    assert re.fullmatch(r"2\.2\.0\+edited\.\w+", label())


def test_old_logs_go_when_asked_and_what_a_killed_command_left_goes_unasked(site):
    hold = "from torchbisect_workers import temporary as t; import os, sys, pathlib\n"
    hold += "with t.owned(pathlib.Path(sys.argv[1])): os._exit(0)"
    subprocess.run([sys.executable, "-c", hold, site.cache / "work/killed"], check=True)
    (site.cache / "work/unmarked").mkdir()
    old, *others = (site.home / "logs" / site.run["id"]).iterdir()
    kept, shared = overlay_archive.kept(site.home), Blobs(site.home)  # were the home the cache too
    stale, fresh = (kept.path(kept.put(text)) for text in (b"a", b"b"))
    wheel = shared.path(shared.put(b"built"))
    for path in (old, stale, wheel):
        os.utime(path, (0, 0))
    assert "no sign" in site.bisect("logs", "--prune=+7d", code=2).stderr and old.exists()
    assert json.loads(site.here("logs", "--prune=30d", "--json"))["removed"] == 1
    assert not old.exists() and not stale.exists() and all(map(Path.exists, [*others, fresh]))
    assert wheel.exists()
    assert [path.name for path in (site.cache / "work").iterdir()] == ["unmarked"]
    assert json.loads(site.here("show", site.run["id"], "--json")) == site.run
    assert "were removed" in site.bisect("logs", old.name[:8], code=2).stderr


def test_an_issue_has_the_module_that_a_command_runs(site):
    site.write("kit/__main__.py", "import torch; assert open('want.txt').read() == 'b'")
    site.write("want.txt", "a")
    site.bisect("run", "--torch=2.2", "--", "python", "-m", "kit", code=1)
    text = site.bisect("show", "--format=issue", code=0).stdout
    assert "Save as `kit/__main__.py`" in text


def test_an_issue_fits_github_whatever_its_files_weigh(site):
    for n in range(3):
        site.write(f"heavy{n}.py", f"NOTE = '{'é' * 99}'\n" * 140)
    site.write("big.py", "import heavy0, heavy1, heavy2\nraise ValueError('long\\n' * 50_000)")
    site.bisect("run", "big.py", "--torch=2.2", code=1)
    text = site.bisect("show", "--format=issue", code=0).stdout
    assert len(text.encode()) <= 65_536 and text.count("```") % 2 == 0
    assert "Save as `big.py`" in text and "Not shown here: `heavy0.py`, `heavy1.py`" in text
    assert "PyTorch version: 2.2.0" in text


def test_a_probe_of_a_cluster_opens_on_this_machine(tmp_path, shared_ray):
    with Site(tmp_path, shared_ray.variables) as site:
        site.release("2.1.0")
        site.write("bug.py", "import torch; exit(4)")
        site.bisect("run", "bug.py", "--torch=2.1", code=1)
        assert not list(site.cache.glob("envs/*/lib"))
        gone = {"TORCHBISECT_RAY_ADDRESS": "127.0.0.1:1"}
        site.bisect("shell", "--", "repro", code=4, env=gone)
