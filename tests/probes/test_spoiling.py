"""Trouble with the machine is mended, retried or an error, and never a stored failure."""

from dataclasses import replace

import pytest

from standins.prober import failure, outcome_of, plan_of, release
from torchbisect.model.plans import Probe
from torchbisect.probes.retry_policy import Caution, Retry, verdict
from torchbisect_workers.launch.cold import free_port

PROBE = Probe(plan_of().jobs[0], release("2.9.0"))
CONFIG = """
repros:
  port: {script: port.py, axes: {copy: [1, 2]}}
  files: files.py
  fork: fork.py
  reads: reads.py
"""
SCRIPTS = {
    # The first to bind holds the port until the other has tried it.
    "port.py": """
        import os, socket, time
        try:
            held = socket.create_server(("127.0.0.1", int(os.environ["TEST_PORT"])))
        finally:
            open(f"../tried{os.environ['BISECT_COPY']}", "w").close()
        while not (os.path.exists("../tried1") and os.path.exists("../tried2")):
            time.sleep(0.01)
    """,
    "files.py": """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (50, 50))
        def leak(): return [open(__file__) for _ in range(99)]
        leak()
    """,
    "fork.py": """
        import os, torch.device
        if torch.OWNER != os.getpid():
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess.")
    """,
    "reads.py": "import torch.device\nassert open('limit.txt').read() == 'high'",
}


def settled(message):
    """How often it was launched, and the outcome, if every launch fails like this."""
    had, launches = Caution(), 1
    while True:
        outcome = outcome_of(replace(PROBE, cold=had.cold), failure(message))
        if not isinstance(result := verdict(outcome, had), Retry):
            return launches, result.status
        had, launches = had.plus(result.caution), launches + 1


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("[Errno 122] Disk quota exceeded: 'ckpt'", (2, "error")),
        ("[enforce fail at inline_container.cc:603] . unexpected pos 64 vs 0", (2, "error")),
        ("Too many open files. Communication with the workers is no longer possible", (2, "error")),
        ("Cannot re-initialize XPU in forked subprocess", (2, "error")),
        ("code: -98, name: EADDRINUSE, message: address already in use", (2, "fail")),
        ("out of resource: shared memory, Required: 131072, Hardware limit: 101376", (1, "fail")),
    ],
)
def test_what_becomes_of_a_failure_that_repeats(message, expected):
    assert settled(message) == expected


def test_one_run_with_every_kind_of_trouble_and_the_next(laptop):
    port = free_port()
    owner = "import os\nfrom .version import __version__\nOWNER = os.getpid()\n"
    laptop.release("2.8.0", {"torch/__init__.py": owner, "torch/device.py": "# whole\n"})
    for name, text in {**SCRIPTS, "matrix.yaml": CONFIG, "limit.txt": "low"}.items():
        laptop.write(name, text)
    # Cut through the hard link, so the installer's own copy is damaged too.
    venv = laptop.here("env", "path", "2.8.0").strip()
    next(laptop.cache.joinpath(venv).glob("lib/*/site-packages/torch/device.py")).write_text("(")

    def run(*names):
        found = laptop.json("run", *names, "--jobs", 2, env={"TEST_PORT": port})["results"]
        return [(result["repro"], result["status"], result["cached"]) for result in found], found

    statuses, results = run()
    assert [status for _, status, _ in statuses] == ["pass", "pass", "error", "pass", "fail"]
    assert "too many files" in results[2]["reason"] and results[3]["launcher"] == "cold"
    assert results[4]["signature"]["type"] == "AssertionError"
    laptop.write("limit.txt", "high")
    assert run("fork", "reads")[0] == [("fork", "pass", False), ("reads", "pass", False)]
