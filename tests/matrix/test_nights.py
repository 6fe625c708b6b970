"""The real program, night after night, against a loopback nightly index and GitHub."""

import textwrap
import time

import pytest

from standins.github import GitHub

NIGHTLY = ("run", "--torch", "nightly", "--bisect", "--fail-on", "new")
REPRO = """
    import os
    from torch import ops

    if os.environ["BISECT_AC"] == "full":
        ops.recompute()
"""


def publish(site, day, broken=False):
    body = 'raise RuntimeError("view size is not compatible")' if broken else "pass"
    site.nightly(f"2.9.0.dev202507{day:02}", {"torch/ops.py": f"def recompute():\n    {body}\n"})


def prepare(site, repro=REPRO):
    site.release("2.8.0", {"torch/ops.py": "def recompute():\n    pass\n"})
    site.write("repro.py", repro)
    site.write("matrix.yaml", "repros: {sac: {script: repro.py, axes: {ac: [none, full]}}}")


def changes(run):
    return [(result["status"], result["change"]) for result in run["results"]]


@pytest.mark.long
def test_five_nights(site):
    prepare(site)
    with GitHub() as github:

        def night(code):
            run = site.json(*NIGHTLY, code=code)
            site.here("comment", "--pr", 7, env=github.variables)
            [comment] = github.bodies(7)
            return run, comment

        publish(site, 2)
        green, comment = night(0)
        assert changes(green) == [("pass", None)] * 2
        assert "passed" in comment

        for day in (3, 4):
            publish(site, day, broken=True)
        broken, comment = night(1)
        assert changes(broken) == [("pass", None), ("fail", "new")]
        [finding] = broken["findings"]
        assert (finding["before"], finding["after"]) == ("2.9.0.dev20250702", "2.9.0.dev20250703")
        assert (finding["cause"], finding["fails_when"]) == ("torch", "ac=full")
        assert "New failure" in comment and "2.9.0.dev20250703" in comment

        publish(site, 5, broken=True)
        for _ in range(2):  # still broken; then no new nightly, which runs again all the same
            still, comment = night(0)
            assert changes(still) == [("pass", None), ("fail", "still")]
            assert (still["findings"], still["probes"]) == ([], 2)
            assert "New failure" not in comment and "2.9.0.dev20250703" in comment

        publish(site, 6)
        fixed, comment = night(0)
        assert changes(fixed) == [("pass", None), ("pass", "fixed")]
        assert "Fixed" in comment
        assert github.count("POST") == 1


def test_an_edit_of_the_project_is_not_blamed_on_the_new_nightly(site):
    prepare(site, "import helper")
    site.write("helper.py", "")
    publish(site, 1)
    site.bisect(*NIGHTLY, code=0)
    publish(site, 2)
    site.write("helper.py", "raise ValueError('our own mistake')")
    [finding] = site.json(*NIGHTLY, code=1)["findings"]
    assert finding["cause"] == "project"


def test_two_overlapping_calls_take_turns_and_with_reuse_do_the_work_once(site, tmp_path):
    ran, go = tmp_path / "ran", tmp_path / "go"
    repro = f"""
        import os, time
        print(os.environ["BISECT_AC"], file=open({str(ran)!r}, "a"), flush=True)
        while not os.path.exists({str(go)!r}):
            time.sleep(0.05)
    """
    prepare(site, textwrap.dedent(repro))
    publish(site, 1)
    first = site.spawn(*NIGHTLY)
    while not ran.exists():
        assert first.poll() is None, first.stderr.read()
        time.sleep(0.05)
    second = site.spawn(*NIGHTLY, "--reuse")
    waited = any("waiting for another" in line for line in second.stderr)
    go.touch()
    assert (waited, first.wait(), second.wait()) == (True, 0, 0)
    assert sorted(ran.read_text().split()) == ["full", "none"]


def test_files_that_setup_and_probes_write_do_not_cost_a_rerun(laptop):
    laptop.release("2.8.0")
    laptop.write("stamp.py", "import sys, time; print(time.time(), file=open(sys.argv[1], 'w'))")
    repro = "{project: ., setup: python stamp.py asset.txt, command: python stamp.py result.txt}"
    laptop.write("matrix.yaml", f"repros: {{train: {repro}}}")
    assert [laptop.json("run", "--reuse", code=0)["probes"] for _ in range(2)] == [1, 0]
    assert (laptop.folder / "asset.txt").exists()
