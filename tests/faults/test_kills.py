"""Whatever dies, no verdict is wrong, no outcome is lost and no process is left."""

import os
import signal

import psutil
import pytest

from standins.resuming import kill_and_resume
from standins.watching import eventually, is_alive, marked_processes, pids_in

# Cell b stalls, with a daemon in a session of its own, until the gate is open.
STALLS = """
    import os, subprocess, time, torch
    cell, marks = os.environ["BISECT_CELL"], os.environ["MARKS"]
    if os.environ["RANK"] == "0":
        print(cell, file=open(f"{marks}/ran", "a"))
    if cell == "b" and not os.path.exists(f"{marks}/gate"):
        daemon = subprocess.Popen(["sleep", "600"], start_new_session=True)
        for pid in (daemon.pid, os.getpid()):
            open(f"{marks}/{pid}.pid", "w").close()
        time.sleep(600)
"""
RUN = ("run", "repro.py", "--torch", "2.8.0", "--ranks", "2", "--jobs", "1")


def stalled(site, *words, env=None):
    site.release("2.8.0")
    site.write("repro.py", STALLS)
    process = site.spawn(*RUN, *words, env={"MARKS": site.folder.parent, **(env or {})})
    eventually(lambda: len(pids_in(site.folder.parent)) == 4 or process.poll() is not None)
    assert process.poll() is None, process.communicate()
    return process


@pytest.mark.parametrize(
    ("where", "number", "launcher"),
    [
        ("laptop", signal.SIGKILL, "torchrun"),
        ("laptop", signal.SIGINT, "auto"),
        ("site", signal.SIGKILL, "auto"),
    ],
)
def test_a_killed_controller_leaves_nothing_and_resumes(request, where, number, launcher):
    site = request.getfixturevalue(where)
    process = stalled(site, "--set", "cell=a,b", "--launcher", launcher)
    eventually(lambda: site.json("status")["probes"] == 1)
    assert "still running" in site.bisect("resume", code=2).stderr
    started = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(number)
    assert process.wait(60) == (130 if number == signal.SIGINT else -signal.SIGKILL)
    pids = pids_in(site.folder.parent) + [child.pid for child in started]
    eventually(lambda: not any(map(is_alive, pids)), seconds=10)
    eventually(lambda: not marked_processes(str(site.folder.parent)))
    assert site.json("status")["state"] == "interrupted"

    site.write("../gate", "")
    resumed = site.json("resume", env={"MARKS": site.folder.parent}, code=0)
    assert [result["status"] for result in resumed["results"]] == ["pass", "pass"]
    assert (site.folder.parent / "ran").read_text().split() == ["a", "b", "b"]


def worker_above(site):
    rank = psutil.Process(pids_in(site.folder.parent)[0])
    return next(p for p in rank.parents() if " ".join(p.cmdline()).startswith("ray::"))


def test_a_dead_worker_is_retried_a_bounded_number_of_times_and_is_never_bad(site):
    process = stalled(site, "--set", "cell=b", "--launcher", "torchrun", "--json")
    for _ in range(3):
        eventually(lambda: len(pids_in(site.folder.parent)) == 4)
        worker, pids = worker_above(site), pids_in(site.folder.parent)
        for pid in pids:
            (site.folder.parent / f"{pid}.pid").unlink()
        os.kill(worker.pid, signal.SIGKILL)
        eventually(lambda: not any(map(is_alive, pids)), seconds=10)  # noqa: B023
    assert process.wait() == 3
    (result,) = site.json("show")["results"]
    assert result["status"] == "error" and "tried 3 times" in result["reason"]


def test_an_edit_during_a_run_stores_nothing_under_the_old_files(laptop):
    laptop.release("2.8.0")
    waits = "open('../began', 'w')\nwhile not os.path.exists('../edited'): time.sleep(0.02)"
    script = laptop.write("repro.py", f"import os, time\n{waits}")
    process = laptop.spawn("run", "repro.py", "--torch", "2.8.0")
    eventually(laptop.folder.with_name("began").exists)
    script.write_text("pass")
    laptop.write("../edited", "")
    assert "repro.py changed while" in process.communicate()[1] and process.returncode == 3
    assert laptop.json("status")["probes"] == 0


@pytest.mark.long
def test_killing_and_resuming_gives_the_uninterrupted_answer(site):
    assert kill_and_resume(site, rounds=1) == 1
