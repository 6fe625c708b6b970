import json
import os
import pty
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

REPRO = """
    import os, torch
    from torch import behaviour
    print("loss=" + ("2.0" if os.environ["BISECT_TP"] == "2" and behaviour.DRIFTS else "1.0"))
    assert not (behaviour.BROKEN and os.environ["BISECT_TP"] == "2"), "sharding is wrong"
"""


def publish(site, broken_from=9, drifts_from=9):
    for minor in range(1, 7):
        flags = f"BROKEN, DRIFTS = {minor >= broken_from}, {minor >= drifts_from}"
        site.release(f"2.{minor}.0", {"torch/behaviour.py": flags})
    site.write("my repro.py", REPRO)


def test_a_search_and_every_way_to_look_at_it(site):
    publish(site, broken_from=4)
    found = site.json("start", "my repro.py", "--set", "tp=1,2", code=0)
    (finding,) = found["findings"]
    assert (finding["kind"], finding["before"], finding["after"]) == (
        "regression",
        "2.3.0",
        "2.4.0",
    )
    assert (finding["cell"], finding["fails_when"]) == ({"tp": "2"}, "tp=2")
    assert site.json("show")["findings"] == found["findings"]
    assert "sharding is wrong" in site.bisect("show", found["id"], code=0).stdout
    status = site.json("status")
    assert (status["state"], status["probes"]) == ("finished", found["probes"])
    assert "AssertionError: sharding is wrong" in site.bisect("logs", code=0).stdout
    passed = next(probe for probe in site.json("logs")["probes"] if probe["status"] == "pass")
    assert "loss=1.0" in site.bisect("logs", passed["id"], code=0).stdout
    (again,) = site.json(*shlex.split(finding["repeat"])[1:], code=0)["findings"]
    assert (again["before"], again["after"]) == ("2.3.0", "2.4.0")


@pytest.mark.long
def test_parity_makes_a_silent_wrong_result_searchable(site):
    publish(site, drifts_from=6)
    site.write(
        "matrix.yaml",
        """
        repros:
          drift:
            script: my repro.py
            axes: {tp: [1, 2]}
            parity: {metric: loss, baseline: {tp: 1}, rtol: 1.0e-3}
        """,
    )
    done = site.bisect("start", "drift", "--set", "tp=2", "--json", code=0)
    (finding,) = json.loads(done.stdout)["findings"]
    assert (finding["after"], finding["signature"]["kind"]) == ("2.6.0", "mismatch")
    logged = [p for p in json.loads(site.here("logs", "--json"))["probes"] if p["status"] == "fail"]
    assert {probe["cell"]["tp"] for probe in logged} == {"2"}
    assert json.loads(site.here("status", "--json"))["statuses"]["fail"] == len(logged)
    assert done.stderr.count("\nfail ") == len(logged)


@pytest.mark.parametrize("words", [["--help"], ["versions"], ["versions", "--json"]], ids=str)
def test_a_closed_pipe_is_no_verdict(laptop, words):
    laptop.release("2.8.0")
    reader, writer = os.pipe()
    os.close(reader)
    process = laptop.spawn(*words, stdout=writer, stderr=writer)
    os.close(writer)
    assert process.wait() == 141


def test_an_unreachable_repository_is_an_error_and_no_repository_a_skip(laptop):
    laptop.release("2.8.0")
    laptop.write("repro.py", "")
    words = ("run", "repro.py", "--torch", "0123456789abcdef", "--torch-repo")
    gone = laptop.json(*words, laptop.index.url_of("gone.git"), code=3)
    none = laptop.json(*words, "none", code=1)
    assert [run["results"][0]["status"] for run in (gone, none)] == ["error", "skip"]


def test_a_spent_budget_resumes(site):
    publish(site)
    words = ("run", "my repro.py", "--set", "tp=1", "--torch", "2.1.0")
    stopped = site.json(*words, "--budget", "0.001s")
    assert (stopped["state"], stopped["probes"]) == ("out_of_budget", 0)
    resumed = site.json("resume", "--budget", "1h", code=0)
    assert (resumed["id"], resumed["results"][0]["status"]) == (stopped["id"], "pass")


def test_embedded_ray_shows_live_progress_and_a_stored_run_needs_neither_ray_nor_index(laptop):
    publish(laptop, broken_from=2)
    words = ("run", "my repro.py", "--set", "tp=1,2", "--torch", "2.1..2.2")
    screen, terminal = pty.openpty()
    first = laptop.spawn(*words, stderr=terminal, env={"TERM": "xterm"})
    os.close(terminal)
    shown = b""
    with pytest.raises(OSError, match="Input/output"):  # how a terminal ends
        while True:
            shown += os.read(screen, 1 << 16)
    assert first.wait() == 1 and b"to go" in shown and b"\x1b[" in shown

    asked = len(laptop.index.requests)
    modules = imported(laptop, *words, "--reuse", code=1)
    assert not modules & {"ray", "requests", "torchbisect_workers.pool.client"}
    again = laptop.json("show")
    assert [r["cached"] for r in again["results"]] == [True] * 4 and again["probes"] == 0
    assert len(laptop.index.requests) == asked

    listed = laptop.json("env", "list")["environments"]
    folder = laptop.bisect("env", "path", "2.1", code=0).stdout.strip()
    assert len(listed) == 2 and folder in [entry["path"] for entry in listed]
    assert len(laptop.json("env", "prune", "--all")["removed"]) == 2
    assert not Path(folder).exists()


def imported(site, *args, code=0):
    words = [sys.executable, "-X", "importtime", "-m", "torchbisect", *args]
    done = subprocess.run(
        words, env=site.variables, cwd=site.folder, capture_output=True, text=True
    )
    assert done.returncode == code and done.stdout, done.stderr[-2000:]
    modules = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "torchbisect.cli.app" in modules
    return modules


def test_quick_commands_import_nothing_heavy(site):
    publish(site, broken_from=2)
    site.bisect("start", "my repro.py", "--set=tp=2", "--good=2.1", "--bad=2.2", code=0)
    heavy = {"ray", "git", "requests", "jinja2", "pypi_simple", "torchbisect.probes"}
    assert not imported(site, "list") & heavy
    for command in ("--help", "status", "show"):
        assert not imported(site, command) & (heavy | {"yaml"}), command


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("start", "name a repro"),
        ("strat", "No such command"),
        ("start repro_sac_pc", "repro_sac_cp"),
        ("start repro_sac_cp --good 2.3.9", "2.3.0"),
        ("start repro_sac_cp --god 2.3", "--good"),
        ("start repro_sac_cp --confidence 99", "--confidence"),
        ("start repro_sac_cp --confidence nan", "--confidence nan"),
        ("start repro_sac_cp --max-probes 1", "--max-probes"),
        ("start repro_sac_cp --expect a --metric b", "Give one"),
        ("start repro_sac_cp --expect (1", "is not a regex"),
        ("start repro_sac_cp --expect=", "--expect is empty"),
        ("start repro_sac_cp --metric=", "--metric is empty"),
        ("start repro_sac_cp --package-repo .", "needs --package"),
        ("start repro_sac_cp --torch 2.1 --good 2.0", "--good is for a search of several"),
        ("run repro_sac_cp --budget soon", "--budget 'soon'"),
        ("run repro_sac_cp --timeout 0", "--timeout '0'"),
        ("run repro_sac_cp --set cp=0", "cp"),
        ("run repro_sac_cp --jobs 0", "--jobs"),
        ("run --", "followed by a command"),
        ("show nonesuch", "no run has ID"),
        ("triage missing.log", "cannot read missing.log"),
    ],
)
def test_bad_input_gets_one_message_and_leaves_no_run(laptop, words, message):
    publish(laptop)
    done = laptop.bisect(*words.split(), code=2)
    assert message in done.stderr and done.stderr.count("error: ") == 1 and not done.stdout
    assert "nothing has been run" in laptop.bisect("status", code=2).stderr


def test_versions_and_list_run_nothing(laptop):
    publish(laptop)
    laptop.release("2.7.0", tag="cp27-cp27m-win32")
    listed = laptop.json("versions")["versions"]
    assert [entry["available"] for entry in listed] == [True] * 6 + [False]
    (repro,) = laptop.json("list", "my repro.py", "--set", "tp=2", "--set", "ep=2,4")["repros"]
    assert repro["cells"] == [{"cell": {"tp": "2", "ep": "2"}, "ranks": 2}]
    assert "ep" in repro["left_out"][0]["reason"]


def test_doctor_names_what_is_wrong_and_the_fix(site):
    publish(site)
    checks = {c["name"].split()[0]: c for c in site.json("doctor", code=0)["checks"]}
    assert checks.keys() >= {"torch", "nightly", "disk", "compiler", "git", "ray", "node"}
    wrong = site.bisect("doctor", env={"RAY_AUTH_TOKEN": "0" * 32}, code=3).stdout
    assert "RAY_AUTH_TOKEN" in wrong


def test_no_command_prints_a_credential_in_its_json(site):
    site.write("job.log", "RuntimeError: cannot fetch https://me:hunter2@host/data")
    message = site.json("triage", "job.log", code=0)["signature"]["message"]
    assert message == "cannot fetch https://****@host/data"
