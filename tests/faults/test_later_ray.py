"""Probes still run on a Ray that lacks the private names that the pool uses."""

import json
from pathlib import Path

import psutil
import pytest

import standins
from standins.watching import eventually


@pytest.fixture
def later_ray(tmp_path):
    (tmp_path / "renamed").mkdir()
    hook = Path(standins.__file__).with_name("later_ray")
    return {"PYTHONPATH": hook, "RENAMED": tmp_path / "renamed"}


@pytest.mark.long
def test_an_embedded_ray_then_starts_its_usual_services(laptop, later_ray, tmp_path):
    laptop.release("2.8.0")
    running = tmp_path / "running"  # a probe's writes in its own folder are not seen outside
    laptop.write(
        "repro.py",
        f"""
        import os, time
        open({str(running)!r}, "w").close()
        while os.path.exists({str(running)!r}):
            time.sleep(0.05)
        """,
    )
    command = laptop.spawn("run", "repro.py", "--torch=2.8", "--json", env=later_ray)
    eventually(lambda: running.exists() or command.poll() is not None)
    assert running.exists(), command.communicate()
    children = psutil.Process(command.pid).children(True)
    lines = " ".join(" ".join(child.cmdline()[:3]) for child in children).lower()
    running.unlink()
    stdout, stderr = command.communicate()
    assert [result["status"] for result in json.loads(stdout)["results"]] == ["pass"], stderr
    assert "agent" in lines and "monitor" in lines


def test_a_cluster_then_chooses_the_node_itself(site, later_ray):
    site.release("2.8.0")
    run = site.json("run", "--torch=2.8", "--", "true", env=later_ray, code=0)
    assert [result["status"] for result in run["results"]] == ["pass"]
    assert (later_ray["RENAMED"] / "ray.util.scheduling_strategies").exists()
