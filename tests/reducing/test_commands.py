"""`bisect reduce`, through the command line, on stand-in releases."""

import json
import re
import shlex
import signal
import subprocess

import pytest

from standins.site import Site

OPS = """\
import os, random, signal, time

class Box:
    def __init__(self, size):
        self.size = size

def _check(box, most):
    if box.size > most:
        raise ValueError("the box is larger than this kernel can take")

def fuse(box, mode="plain", depth=1):
    _check(box, {fuse} if mode == "tiled" and depth > 1 else 99)
    return box.size

def halve(box):
    return Box(box.size // 2)

def grow(box):
    _check(box, {grow})
    return Box(box.size * 2)

def total(values, mode="plain"):
    return float(sum(values)) * ({factor} if mode == "tiled" else 1)

def gather(box):
    _check(box, {fuse} if os.environ["RANK"] == "1" else 99)

def race(box):
    _check(box, {fuse} if random.random() < 0.6 else 99)

def wait(box):
    while box.size > {fuse}:
        time.sleep(0.1)

def copy(box):
    if box.size > {fuse}:
        signal.raise_signal(signal.SIGSEGV)
"""
PROJECT = {
    "train.py": """
        import argparse, json, os, shutil
        import torch.ops
        from lib import data, model

        API_TOKEN = "hf_abcdefghijklmnopqrstuvwxyz0123456789"

        def main():
            parser = argparse.ArgumentParser()
            parser.add_argument("--scratch")
            args = parser.parse_args()
            settings = json.load(open("settings.json"))
            shutil.rmtree(os.path.join(args.scratch, "old"), ignore_errors=True)
            net = model.Net(settings, API_TOKEN)
            for row in data.rows():
                print("patient", row["name"], net.step(torch.ops.Box(int(row["size"]))))

        if __name__ == "__main__":
            main()
    """,
    "lib/__init__.py": "",
    "lib/data.py": """
        import csv, pathlib

        def rows():
            with open(pathlib.Path(__file__).parent / "rows.csv") as file:
                return list(csv.DictReader(file))
    """,
    "lib/model.py": """
        from torch import ops

        class Net:
            def __init__(self, settings, token):
                self.settings, self.token = settings, token

            def save(self):
                raise NotImplementedError

            def step(self, box):
                hidden = ops.grow(ops.halve(box))
                return ops.fuse(hidden, self.settings["mode"], self.settings["depth"])
    """,
    "lib/rows.csv": "name,size\nZebediah,40\n",
    "matrix.yaml": "repros: {train: {script: train.py, files: [settings.json, lib/rows.csv]}}",
    "settings.json": '{"mode": "tiled", "depth": 3}',
}


def publish(site):
    site.release("2.1.0", {"torch/ops.py": OPS.format(fuse=99, grow=98, factor=1)})
    site.release("2.2.0", {"torch/ops.py": OPS.format(fuse=30, grow=25, factor=3)})


def code_of(script):
    return [line for line in script.splitlines() if line.strip() and not line.startswith("#")]


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def exit_codes(site, tmp_path, script):
    """On each release, in a folder that has nothing else."""
    (folder := tmp_path / "empty").mkdir()
    (folder / "small.py").write_text(script)
    for version in ("2.1.0", "2.2.0"):
        python = f"{site.bisect('env', 'path', version, code=0).stdout.strip()}/bin/python"
        yield subprocess.run([python, "small.py"], cwd=folder, capture_output=True).returncode


@pytest.fixture(scope="module")
def project(tmp_path_factory, shared_ray):
    root = tmp_path_factory.mktemp("reducing")
    with Site(root, shared_ray.variables) as site:
        publish(site)
        for name, text in PROJECT.items():
            site.write(name, text)
        site.scratch = root / "scratch"
        site.scratch.mkdir()
        (site.scratch / "precious").write_text("kept")
        words = ("train", "--good=2.1", "--bad=2.2", "--", f"--scratch={site.scratch}")
        site.search = site.json("start", *words, code=0)
        site.before = files_in(site.folder)
        done = site.bisect("reduce", "--json", code=0)
        run = json.loads(done.stdout)
        site.id, site.reduction, site.progress = run["id"], run["reduction"], done.stderr
        yield site


def test_a_project_becomes_one_small_script_that_shows_its_bug_alone(project, tmp_path):
    script = (project.folder / "reduced.py").read_text()
    assert script == project.reduction["script"] and project.reduction["confirmed"]
    assert len(code_of(script)) == project.reduction["lines"] <= 4
    assert list(exit_codes(project, tmp_path, script)) == [0, 1]
    heading = " ".join(line[1:].strip() for line in script.splitlines() if line.startswith("#"))
    assert re.search(
        r"Fails on torch 2\.2\.0 .* Passes on torch 2\.1\.0.* python reduced\.py", heading
    )
    assert "Seen: ValueError: the box is larger" in heading
    counts = [int(n) for n in re.findall(r"(?m)^lines +(\d+)", project.progress)]
    assert counts[0] > 20 > counts[-1]


def test_it_stays_with_the_bug_whose_lines_were_proven(project):
    """`grow` gives the same error from the same place, in fewer words."""
    assert "ops.fuse(" in project.reduction["script"] and "grow" not in project.reduction["script"]


def test_nothing_private_is_in_it_and_nothing_of_the_users_has_changed(project):
    for private in ("hf_abc", "Zebediah", str(project.folder.parent), "rows.csv"):
        assert private not in project.reduction["script"]
    assert (project.scratch / "precious").read_text() == "kept"
    assert project.before.items() <= files_in(project.folder).items()


def test_the_finding_offers_it_and_the_issue_has_it_in_place_of_the_trainer(project):
    id = project.search["id"]
    assert project.search["findings"][0]["next"][-1] == f"bisect reduce {id}"
    issue = project.bisect("show", id, "--format", "issue", code=0).stdout
    assert project.reduction["script"].strip() in issue and "python reduced.py" in issue
    assert not re.search(r"train\.py|model\.py|Net|self\.settings", issue)
    assert 'File "reduced.py"' in issue


def test_its_page_shows_nothing_of_the_uncut_program(project):
    page = project.bisect("show", project.id[-4:], "--format=html", code=0).stdout
    assert "ops.fuse(" in page and not re.search(r"model\.py|self\.settings", page)


def test_a_search_goes_on_from_it(project):
    words = shlex.split(project.reduction["next"][-1])[1:]
    [finding] = project.json(*words, "--depth=release", code=0)["findings"]
    assert finding["signature"]["id"] == project.search["findings"][0]["signature"]["id"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "reduced.py exists. Name another with --output, or add --force"),
        (["--output=train.py", "--force"], "is one of the repro's own files"),
        (["--output=lib"], "is a folder"),
        (["--output=no/where.py"], "there is no folder"),
        (["--output=new.py", "--finding=9"], "has 1 finding"),
    ],
)
def test_a_bad_output_is_refused_before_anything_runs(project, words, cause):
    before = files_in(project.folder)
    said = project.bisect("reduce", project.search["id"], *words, code=2).stderr
    assert cause in said and said.count("\n") == 1 and files_in(project.folder) == before


@pytest.mark.long
def test_ctrl_c_leaves_the_best_script_so_far_and_resume_goes_on(project):
    process = project.spawn("reduce", project.search["id"], "--output=stopped.py")
    sizes = (line for line in process.stderr if line.startswith("lines"))
    next(sizes), next(sizes)
    process.send_signal(signal.SIGINT)
    said = process.stderr.read()
    assert process.wait() == 130 and re.search(r"best script so far, of \d+ lines", said)
    early = (project.folder / "stopped.py").read_text()
    assert "# Un" in early and "hf_abc" not in early and "Zebediah" not in early
    assert project.json("resume", code=0)["reduction"]["lines"] == project.reduction["lines"]
    assert "# Un" not in (project.folder / "stopped.py").read_text()


def reduced(site, script, *words, code=0):
    publish(site)
    site.write("bug.py", script)
    site.bisect("start", "bug.py", *words, code=code)
    return site.json("reduce", code=0)["reduction"]


BETWEEN = ("--good=2.1", "--bad=2.2", "--depth=release")


def test_a_changed_number_ends_in_an_assertion_of_the_good_value(site, tmp_path):
    script = """
        import sys, time
        from torch import ops
        def main():
            for step in range(1, 4):
                took = time.time()
                loss = ops.total([step, 2], mode="tiled")
                print(f"loss={loss}")
        sys.exit(main())
    """
    small = reduced(site, script, *BETWEEN, "--metric=loss")["script"]
    assert code_of(small)[-1].startswith("assert abs(actual - ") and len(code_of(small)) <= 4
    assert list(exit_codes(site, tmp_path, small)) == [0, 1]


@pytest.mark.long
def test_with_no_good_build_the_script_keeps_a_switch_for_the_passing_cell(site, tmp_path):
    script = """
        import os
        from torch import ops
        def settings():
            return {"mode": os.environ["BISECT_MODE"], "depth": 2}
        print("starting")
        ops.fuse(ops.Box(40), **settings())
    """
    small = reduced(site, script, "--torch=2.2.0", "--set=mode=by row,tiled")["script"]
    assert "with FAILING = False, as with mode=by row" in small and "environ" not in small
    mended = small.replace("\nFAILING = True", "\nFAILING = False")
    assert list(exit_codes(site, tmp_path, mended)) == [0, 0]


@pytest.mark.long
def test_it_keeps_only_the_ranks_that_the_bug_needs(site):
    script = "from torch import ops\nprint('joined')\nops.gather(ops.Box(40))"
    found = reduced(site, script, *BETWEEN, "--ranks=2")
    assert found["command"] == "torchrun --nproc_per_node=2 --master_addr=127.0.0.1 reduced.py"
    site.write("bug.py", "from torch import ops\nops.grow(ops.Box(40))")
    site.bisect("start", "bug.py", *BETWEEN, "--ranks=2", code=0)
    assert site.json("reduce", "--force", code=0)["reduction"]["command"] == "python reduced.py"


@pytest.mark.long
def test_a_flaky_bug_is_run_again(site):
    script = "from torch import ops\nfor n in range(3):\n    print(n)\nops.race(ops.Box(40))"
    assert len(code_of(reduced(site, script, *BETWEEN)["script"])) == 2


@pytest.mark.long
@pytest.mark.parametrize(("function", "seen"), [("wait", "Timeout"), ("copy", "SIGSEGV")])
def test_a_hang_or_a_crash_stays_the_librarys(site, function, seen):
    """Without its `+=`, the script's own loop would hang too, in fewer lines."""
    script = f"""
        from torch import ops
        step = 0
        while step < 3:
            box = ops.halve(ops.Box(80))
            step += 1
        print("trained", step)
        ops.{function}(box)
    """
    found = reduced(site, script, *BETWEEN, "--timeout=5")
    assert found["confirmed"] and f"Seen: {seen}" in found["script"]
    assert f"ops.{function}(" in found["script"] and found["lines"] == 2
    issue = site.bisect("show", "--format=issue", code=0).stdout
    assert "repro.py" not in found["script"] + issue  # the name under which its trials ran


@pytest.mark.long
def test_a_plain_test_and_an_output_folder_elsewhere(laptop, tmp_path):
    site = laptop
    publish(site)
    site.offer_pytest()
    site.write(
        "tests/test_it.py",
        f"""
        import os
        from torch import ops
        def test_other():
            pass
        def test_total():
            os.makedirs({str(tmp_path / "out")!r}, exist_ok=True)
            with open({str(tmp_path / "out/log.txt")!r}, "w") as log:
                found = ops.total([1, 2], "tiled")
                log.write(str(found))
            assert found == 3
        """,
    )
    site.bisect("start", *BETWEEN, "--with=pytest", "--", "pytest", "tests", code=0)
    small = site.json("reduce", code=0)["reduction"]["script"]
    assert "log" not in small and list(exit_codes(site, tmp_path, small)) == [0, 1]


def test_a_shell_pipeline_gets_one_message(site):
    publish(site)
    line = "echo 'from torch import ops; ops.grow(ops.Box(40))' | python"
    run = site.json("start", *BETWEEN, "--", "sh", "-c", line, code=0)
    assert not any("reduce" in line for line in run["findings"][0]["next"])
    said = site.bisect("reduce", code=2).stderr
    assert said.startswith("error: that finding comes from `sh`") and said.count("\n") == 1
    assert site.json("show")["id"] == run["id"] and not (site.folder / "reduced.py").exists()
