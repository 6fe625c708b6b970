import json
import re
import shutil
import subprocess
import sys
from importlib.metadata import version

import psutil
import pytest

from standins.watching import eventually
from torchbisect_workers.pool.connect import RUNS_WITHOUT_AGENTS

REPRO = "import time, torch; time.sleep(0.3); import torch.late"


def test_commands_share_a_store_and_a_cache_too_small_for_both(laptop):
    for minor in range(1, 5):
        laptop.release(f"2.{minor}.0", {"torch/late.py": ""})
    laptop.write("a.py", REPRO)
    laptop.write("b.py", REPRO)
    tiny = {"TORCHBISECT_CACHE_SIZE": "1kB"}
    commands = [
        laptop.spawn("run", name, "--torch", builds, "--json", env=tiny)
        for name, builds in (("a.py", "2.1..2.4"), ("b.py", "2.4,2.3,2.2,2.1"))
    ]
    for command in commands:
        stdout, stderr = command.communicate()
        assert command.returncode == 0, stderr
        assert [result["status"] for result in json.loads(stdout)["results"]] == ["pass"] * 4


@pytest.mark.skipif(not shutil.which("strace"), reason="strace is not installed")
def test_embedded_ray_listens_and_connects_on_loopback_only(laptop):
    laptop.release("2.8.0")
    laptop.write("repro.py", "import time, torch; time.sleep(2)")
    trace = laptop.home.with_name("trace")
    tracer = ["strace", "-f", "--seccomp-bpf", "-e", "trace=bind,connect", "-o", trace]
    words = [sys.executable, "-m", "torchbisect", "run", "repro.py", "--torch=2.8", "--ranks=2"]
    subprocess.run([*tracer, *words], env=laptop.variables, cwd=laptop.folder, check=True)
    calls = [line for line in trace.read_text().splitlines() if "AF_INET" in line]
    found = re.findall(r'(bind|connect)\(.*?(?:inet_addr\(|AF_INET6, )"(.*?)"', "\n".join(calls))
    assert len(found) == len(calls) and {call for call, _ in found} == {"bind", "connect"}
    assert {address for _, address in found} <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


@pytest.mark.skipif(
    not version("ray").startswith(RUNS_WITHOUT_AGENTS), reason="this Ray keeps its agents"
)
def test_embedded_ray_starts_no_agent_and_no_other_idle_service(laptop):
    laptop.release("2.8.0")
    laptop.write("repro.py", "import time; open('../running', 'w'); time.sleep(600)")
    command = laptop.spawn("run", "repro.py", "--torch=2.8")
    eventually(laptop.folder.with_name("running").exists)
    lines = " ".join(
        " ".join(child.cmdline()[:3]) for child in psutil.Process(command.pid).children(True)
    )
    command.terminate()
    command.communicate()
    assert "raylet" in lines and not re.search("(?i)agent|monitor|dashboard", lines)
