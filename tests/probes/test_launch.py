import json
import os
import signal
import threading

import psutil
import pytest

from standins.watching import eventually, is_alive, pids_in
from torchbisect_workers.errors import InfraError
from torchbisect_workers.types import OUT_MARK

HEAD = "import os, subprocess, sys, time, torch\nrank = int(os.environ.get('RANK', 0))\n"
DAEMON = """
child = subprocess.Popen(["sh", "-c", "sleep 600 & : > ../$!.pid"], start_new_session=True)
child.wait()
open(f"../{os.getpid()}.pid", "w").close()
"""


def test_each_rank_keeps_its_own_end(node, is_warm):
    body = """
print("I am", rank)
if rank == 1: raise ValueError("only here")
sys.exit([0, 0, 7][rank])
"""
    verdict = node.run(HEAD + body, ranks=3, warm=is_warm)
    assert node.end.launcher == ("warm" if is_warm else "cold")
    assert [rank.code for rank in node.end.ranks] == [0, 1, 7]
    assert [node.log(f"rank{n}").splitlines()[0] for n in range(3)] == [
        f"I am {n}" for n in range(3)
    ]
    assert [(s.kind, s.ranks) for s in verdict.signatures] == [("exception", (1,)), ("exit", (2,))]
    assert "torchbisect_workers" not in node.end.ranks[1].exception


def test_exit_125_is_a_skip_although_another_rank_waits(node, is_warm):
    body = "time.sleep(600) if rank else (print('no such API'), sys.exit(125))"
    verdict = node.run(HEAD + body, ranks=2, warm=is_warm)
    assert (verdict.status, verdict.reason) == ("skip", "no such API")


def test_a_slower_rank_gets_to_record_its_own_failure(node, is_warm):
    body = """
while rank and time.process_time() < 0.6: pass
raise [KeyError, OSError][rank]("mine")
"""
    verdict = node.run(HEAD + body, ranks=2, warm=is_warm)
    assert [signature.type for signature in verdict.signatures] == ["KeyError", "OSError"]


def test_a_crash_is_its_signal_and_is_never_decided_warm(node, is_warm):
    body = "def deep(): os.kill(os.getpid(), 11)\nif rank: deep()"
    (signature,) = node.run(HEAD + body, ranks=2, warm=is_warm).signatures
    assert (signature.kind, signature.type, signature.ranks) == ("signal", "SIGSEGV", (1,))
    assert signature.frames[-1].function == "deep"
    assert node.end.launcher == "cold"


def test_a_failure_during_shutdown_counts(node, is_warm):
    node.run(HEAD + "import atexit; atexit.register(os._exit, 9)", warm=is_warm)
    assert node.end.ranks[0].code == 9


def test_a_hang_gives_every_ranks_stack(node, is_warm):
    body = "def a(): time.sleep(600)\ndef b(): time.sleep(600)\n(b if rank else a)()"
    launch = node.launch(HEAD + body, ranks=2, warm=is_warm, timeout=4)
    end = launch.run()
    assert end.ending == "timeout"
    assert [" in a" in end.ranks[0].stack, " in b" in end.ranks[1].stack] == [True, True]


def test_a_commands_own_ranks_give_their_stacks_too(node):
    (node.root / "hang.py").write_text("import time\ndef stuck(): time.sleep(600)\nstuck()")
    words = ("torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1", "hang.py")
    verdict = node.run(commands=(words,), timeout=4)
    assert {r.rank for r in node.end.ranks if " in stuck" in r.stack} == {0, 1}
    assert verdict.signatures[0].kind == "timeout"


def test_nothing_outlives_a_probe(node, is_warm):
    assert node.run(HEAD + DAEMON, ranks=2, warm=is_warm).status == "pass"
    pids = pids_in(node.root.parent)
    assert len(pids) == 4 and not any(map(is_alive, pids))


def test_a_killed_supervisor_is_no_verdict_and_leaves_nothing(node):
    def kill_supervisor():
        eventually(lambda: len(pids_in(node.root.parent)) == 2)
        processes = map(psutil.Process, pids_in(node.root.parent))
        # The daemon is still called `sh` until it has started `sleep`.
        rank = next(each for each in processes if each.name() not in ("sh", "sleep"))
        os.kill(rank.parent().ppid(), signal.SIGKILL)

    threading.Thread(target=kill_supervisor).start()
    with pytest.raises(InfraError, match="watched the probe was killed"):
        node.run(HEAD + DAEMON + "time.sleep(600)")
    assert not any(map(is_alive, pids_in(node.root.parent)))


def test_a_guard_serves_probe_after_probe_and_is_replaced_when_it_dies(node):
    def guard():
        body = "import os; print(open(f'/proc/{os.getppid()}/stat').read().split()[3])"
        assert node.run(commands=(("python", "-c", body),)).status == "pass"
        return int(node.log("command"))

    first = guard()
    assert guard() == first
    os.kill(first, signal.SIGKILL)
    eventually(lambda: not is_alive(first))
    assert guard() != first


def test_a_flood_keeps_its_head_and_tail(node, is_warm):
    body = "print('first')\nfor _ in range(40): print(('x' * 99 + '\\n') * 10000)\nprint('last')"
    assert node.run(HEAD + body, warm=is_warm).status == "pass"
    log = node.log()
    assert log.startswith("first\n") and log.endswith("last\n") and "bytes left out" in log
    assert len(log) < 2.2e6


def test_a_kill_for_memory_is_reported_as_that(node, is_warm):
    body = "held = b'x' * 400_000_000\ntime.sleep(600)"
    verdict = node.run(HEAD + body, warm=is_warm, shell={"TORCHBISECT_MEMORY_LIMIT": "200MB"})
    assert verdict.status == "fail" and "memory" in verdict.signatures[0].message


def test_the_environment_is_clean(node, is_warm):
    shell = {"PYTHONPATH": "/elsewhere", "API_TOKEN": "withheld-value", "EDITOR": "ed", "RANK": "5"}
    shell |= {"MIRROR": "https://me:withheld@example.com", "PYTHON_EXEC": "/bin/false"}
    body = "import json, site; print(json.dumps([dict(os.environ), site.ENABLE_USER_SITE]))"
    passed = {"HF_TOKEN": "passed-on-value"}
    node.run(HEAD + body, warm=is_warm, shell=shell, passed=passed, variables={"BISECT_AC": "on"})
    seen, user_site = json.loads(node.log())
    assert seen.keys() & shell.keys() == {"EDITOR"} and not user_site
    assert seen["HF_TOKEN"] == "****"
    assert (seen["BISECT_AC"], seen["BISECT_DEVICE"]) == ("on", "cpu")
    assert seen["CUDA_VISIBLE_DEVICES"] == ""
    assert seen["PATH"].startswith(str(node.environment.bin))


def test_each_probe_has_its_own_output_and_compile_caches(node, is_warm):
    body = """
open(os.environ["BISECT_OUT"] + "/kept", "x").close()
os.makedirs(os.environ["TORCHINDUCTOR_CACHE_DIR"])
os.makedirs(os.environ["TRITON_CACHE_DIR"])
"""
    for _ in range(2):
        assert node.run(HEAD + body, warm=is_warm).status == "pass"
        assert (node.folder / "out" / "kept").exists()


def test_a_script_sees_what_python_would_show_it(node, is_warm):
    (node.root / "rank.py").write_text("VALUE = 3")
    body = """
import multiprocessing, rank as sibling
def square(n): return n * n
if __name__ == "__main__":
    assert sys.argv == [__file__, "--flag", "a b"] and "MASTER_ADDR" not in os.environ
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(square, [sibling.VALUE]) == 9
"""
    verdict = node.run(HEAD + body, warm=is_warm, commands=(("--flag", "a b"),))
    assert verdict.status == "pass", node.log()


def test_steps_share_the_output_folder_and_stop_at_a_failure(node):
    steps = (("touch", f"{OUT_MARK}/$(x); y"), ("ls", OUT_MARK), ("false",), ("echo", "too far"))
    assert node.run(commands=steps).status == "fail"
    assert node.log("command") == "$(x); y\n"


def test_a_program_that_is_missing_is_no_verdict(node):
    with pytest.raises(InfraError, match=r"cannot run \./train\.sh: No such file"):
        node.run(commands=(("./train.sh",),))
