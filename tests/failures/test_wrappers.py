"""Real Python processes, whose failures are read through whatever wraps them."""

import sys

import pytest

from torchbisect.failures.signatures import read_log, same

PYTEST = ("-m", "pytest", "-p", "no:cacheprovider")
SHARD = "def shard(): raise ValueError('the shard is empty')\n"
ENDINGS = {
    "a cause": "try: shard()\nexcept ValueError as e: raise RuntimeError('step 3') from e",
    "a quoted context": "try: shard()\nexcept ValueError as e: raise RuntimeError(f'step: {e}')",
    "a failed clean-up": "def close(): 1 / 0\ntry: shard()\nfinally: close()",
    "a handled error before it": (
        "import traceback\ntry: 1 / 0\nexcept Exception: traceback.print_exc()\nshard()"
    ),
    "a fallback": "try: import absent\nexcept ImportError: shard()",
    "printed by hand": (
        "import traceback\ntry: shard()\nexcept Exception: traceback.print_exc(); exit(1)"
    ),
    "a destructor after it": "class A:\n def __del__(self): 1 / 0\na = A()\nshard()",
    "a process pool": (
        "import concurrent.futures as f\n"
        "if __name__ == '__main__': f.ProcessPoolExecutor(1).submit(shard).result()"
    ),
    "a child process": (
        "import subprocess, sys\n"
        "shard() if sys.argv[1:] else subprocess.run([sys.executable, __file__, 'x'], check=True)"
    ),
}


@pytest.mark.parametrize("name", ENDINGS)
def test_the_root_failure_is_found(command, name):
    (found,) = command(SHARD + ENDINGS[name]).signatures
    assert (found.type, found.message) == ("ValueError", "the shard is empty")
    assert found.frames[-1].function == "shard"


def test_a_look_up_that_was_given_a_proper_message_keeps_it(command):
    source = "try: {}['tp']\nexcept KeyError as e: raise ValueError('no such axis') from e"
    assert [found.message for found in command(source).signatures] == ["no such axis"]


def test_types_of_any_name_and_syntax_errors(command):
    assert command("class Diverged(Exception): ...\nraise Diverged('x')").signatures[0].type == (
        "Diverged"
    )
    assert command("def f(:\n").signatures[0].type == "SyntaxError"


@pytest.mark.skipif(sys.version_info < (3, 11), reason="exception groups came with Python 3.11")
def test_each_member_of_a_group_is_a_failure(command):
    source = (
        "try: shard()\nexcept ValueError as e: first = e\n"
        "inner = ExceptionGroup('inner', [OSError('the disk is full')])\n"
        "raise ExceptionGroup('ranks', [first, inner, TypeError('no mesh')])"
    )
    found = command(SHARD + source).signatures
    assert [(one.type, one.message) for one in found] == [
        ("ValueError", "the shard is empty"),
        ("OSError", "the disk is full"),
        ("TypeError", "no mesh"),
    ]
    assert found[0].wrappers[0].startswith("ExceptionGroup: ranks")


TESTS = f"""{SHARD}
def test_passes(): pass
def test_shard():
    print("loss=0.5")
    try:
        shard()
    except ValueError as error:
        raise RuntimeError("step") from error
def test_sum(scale=3):
    total = sum([1, 2], start=0)
    assert total == {{}}
"""


@pytest.mark.parametrize("style", ["auto", "long", "short", "native", "no"])
def test_pytest(command, style):
    verdict = command(TESTS.format(4), *PYTEST, f"--tb={style}", name="test_job.py")
    root = "RuntimeError" if style == "no" else "ValueError"
    assert [found.type for found in verdict.signatures] == [root, "AssertionError"]
    assert verdict.signatures[1].frames[-1].function == "test_sum"
    assert set(verdict.metrics) <= {"seconds", "peak_rss_mib", "loss"}


def test_pytest_and_python_give_one_identity(command):
    shard, total = command(TESTS.format(4), *PYTEST, name="test_job.py").signatures
    assert shard.id == command(SHARD + "shard()").signatures[0].id
    assert total.frames[-1].code == "assert total == 4"
    assert not same(
        total, command(TESTS.format("len('')"), *PYTEST, name="test_job.py").signatures[1]
    )


def test_unittest_keeps_every_failure(command):
    source = f"""{SHARD}import unittest
class Tests(unittest.TestCase):
    def test_shard(self): shard()
    def test_sum(self): self.assertEqual(3, 4)
unittest.main()"""
    found = [(one.type, one.message) for one in command(source).signatures]
    assert found == [("ValueError", "the shard is empty"), ("AssertionError", "3 != 4")]


@pytest.mark.parametrize(
    ("name", "type_", "wrapper"),
    [
        ("autocast-2.7.0", "AttributeError", "InternalTorchDynamoError"),
        ("backend-2.5.1", "NotImplementedError", "BackendCompilerFailed"),
        ("backend-2.16.0", "NotImplementedError", "BackendCompilerFailed"),
        ("fake_matmul-2.9.0", "RuntimeError", "TorchRuntimeError"),
        ("loader-2.16.0", "KeyError", "Caught KeyError in DataLoader"),
        ("spawn_raise", "RuntimeError", "ProcessRaisedException"),
    ],
)
def test_torchs_wrappers(logs, judged, name, type_, wrapper):
    (pasted,) = read_log(logs / f"{name}.txt")
    text = (logs / f"{name}.txt").read_text()
    (probed,) = judged({"code": 1, "exception": text[text.index("Traceback") :]}).signatures
    assert (pasted.type, pasted.id) == (type_, probed.id)
    assert wrapper in pasted.wrappers[0]
