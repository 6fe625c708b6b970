"""When two failures are one bug."""

import itertools
import random

import pytest

from standins.logs import traceback
from torchbisect.failures.signatures import group, matches, read_log, same
from torchbisect.failures.signatures.unwrap import read_exception

BUGS = [
    ["resume-2.4.1", "resume-2.5.1", "resume-2.9.0"],
    ["tangent-2.6.0", "tangent-2.13.0"],
    ["side_effect-2.6.0", "side_effect-2.13.0", "side_effect-2.16.0"],
    ["backend-2.5.1", "backend-2.16.0"],
    ["branch-2.5.1", "branch-2.16.0"],
    ["print-2.5.1", "print-2.16.0"],
    ["fake_matmul-2.5.1", "fake_matmul-2.9.0"],
    ["torchrun_raise", "spawn_raise"],
    ["torchrun_segv", "spawn_segv"],
    ["autocast-2.7.0"],
    ["local_tensor-2.16.0"],
    ["loader-2.16.0"],
]
MAIN = ("train.py", "<module>", "main()")
BACKWARD = [MAIN, ("torch/autograd/graph.py", "_engine_run_backward", "return run_backward(")]
OP = [MAIN, ("torch/_ops.py", "__call__", "return self._op(*args, **kwargs)")]
DYNAMO = [MAIN, ("torch/_dynamo/exc.py", "unimplemented", "raise Unsupported(msg)")]
CLOSE = ("torch/testing/_comparison.py", "assert_close", "raise error_metas[0].to_error(msg)")
CHECK = ("train.py", "check", "assert ok, why")


def failure(error, *frames):
    (signature,) = read_exception(traceback(error, *frames))
    return signature


def mine(code, function="main"):
    return "train.py", function, code


def torchs(code, function="plan"):
    return "torch/distributed/tensor/_dispatch.py", function, code


def test_real_rewordings_are_one_bug_and_other_bugs_are_not(logs):
    found = [(bug[0], read_log(logs / f"{name}.txt")[0]) for bug in BUGS for name in bug]
    for (first, a), (second, b) in itertools.product(found, repeat=2):
        assert same(a, b) == (first == second), (a.message, b.message)


def test_groups_do_not_depend_on_order(logs):
    found = [(name, read_log(logs / f"{name}.txt")[0]) for bug in BUGS for name in bug]
    for seed in range(10):
        random.Random(seed).shuffle(found)
        groups = group([signature for _, signature in found])
        assert sorted(sorted(found[at][0] for at in g) for g in groups) == sorted(map(sorted, BUGS))


def test_a_failure_like_two_others_does_not_join_them():
    places = [torchs("x[0]", "plan"), ("torch/fx/node.py", "copy", "y[1]")]
    one, other = (failure("IndexError: list index out of range", place) for place in places)
    (vague,) = read_exception("IndexError: list index out of range")
    assert same(vague, one) and same(vague, other)
    for order in itertools.permutations([one, other, vague]):
        assert len(group(order)) == 2


@pytest.mark.parametrize("bug", ["resume", "tangent", "backend", "fake_matmul"])
def test_ids_hold_across_releases(logs, bug):
    found = [read_log(path)[0].id for path in logs.glob(f"{bug}-*")]
    assert len(found) > 1 and len(set(found)) == 1


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (
            "shape '[2, 3]' is invalid for input of size 5",
            "shape '[-1, 8, 64]' is invalid for input of size 96",
        ),
        (
            "saved torch.Size([]) but recomputed (3,)",
            "saved torch.Size([4, s0]) but recomputed (3, 1)",
        ),
        (
            "stale storage <Buffer at 0x7f3a10> on cuda:0",
            "stale storage <Buffer at 0x55d2ff> on cuda:7",
        ),
        (
            "cannot load kernel /tmp/a/b.so: bad header",
            "cannot load kernel /home/x/c.so: bad header",
        ),
        ("out of memory. Tried to allocate 20.00 MiB", "out of memory. Tried to allocate 1.5 GiB"),
        ("gradient norm 0.0749125 exceeds limit 1e-05", "gradient norm nan exceeds limit -2"),
        ("weights changed, digest 9f86d081884c", "weights changed, digest 60303ae22b99"),
        ("bad result tensor([1., 2.], grad_fn=<Mul>) found", "bad result tensor(nan) found"),
        (
            'x INTERNAL ASSERT FAILED at "/a/c10/Impl.h":12',
            'x INTERNAL ASSERT FAILED at "../c10/Impl.h":99',
        ),
    ],
)
def test_an_id_survives_values(one, other):
    assert failure(f"RuntimeError: {one}", *OP).id == failure(f"RuntimeError: {other}", *OP).id


def test_an_id_survives_paths_and_line_numbers():
    text = traceback("AssertionError", MAIN, mine("assert loss < 1"))
    moved = text.replace("/job/train.py", r"C:\Users\me\copy.py").replace("line 1", "line 7")
    assert read_exception(text)[0].id == read_exception(moved)[0].id


SAME = {
    "added advice": (
        ("RuntimeError: view size is not compatible with stride", *OP),
        ("RuntimeError: view size is not compatible with stride. Use reshape instead", *OP),
    ),
    "reworded in one function": (
        ("RuntimeError: placement mismatch between mesh and tensor", torchs("raise E(")),
        ("RuntimeError: the mesh does not fit this tensor's placement list", torchs("raise E(")),
    ),
    "a more precise type": (
        ("RuntimeError: addmm kernel is not implemented for Half inputs", *OP),
        ("NotImplementedError: addmm kernel is not implemented for Half inputs", *OP),
    ),
    "an assert that gained a message": (
        ("AssertionError", torchs("assert spec.mesh is not None")),
        ("AssertionError: spec.mesh must not be None", torchs("raise AssertionError(")),
    ),
    "a renamed function": (
        ("TypeError: 'NoneType' object is not iterable", torchs("for s in specs:", "plan")),
        ("TypeError: 'NoneType' object is not iterable", torchs("for s in specs:", "_plan_slow")),
    ),
    "one assertion about another parameter": (
        ("AssertionError: gradient of embedding.weight differs", mine("assert close, why")),
        ("AssertionError: gradient of layers.0.wq.bias differs", mine("assert close, why")),
    ),
    "recursion that overflows elsewhere": (
        ("RecursionError: maximum recursion depth exceeded", torchs("f()")),
        ("RecursionError: maximum recursion depth exceeded in comparison", torchs("g()", "g")),
    ),
}
DIFFERENT = {
    "two asserts in one function": (
        ("AssertionError: loss differs from the reference", mine("assert a, why")),
        ("AssertionError: gradient differs from the reference", mine("assert b, why")),
    ),
    "two asserts with one message": (
        ("AssertionError: result differs from eager mode", mine("assert a, why")),
        ("AssertionError: result differs from eager mode", mine("assert b, why")),
    ),
    "two bare asserts": (
        ("AssertionError", mine("assert a")),
        ("AssertionError", mine("assert b")),
    ),
    "two bare asserts that go on below": (
        ("AssertionError", mine("assert (")),
        ("AssertionError", MAIN, mine("assert (")),
    ),
    "two calls of assert_close": (
        ("AssertionError: Tensor-likes are not close!", mine("assert_close(out, ref)"), CLOSE),
        ("AssertionError: Tensor-likes are not close!", mine("assert_close(grad, ref)"), CLOSE),
    ),
    "two calls of one helper": (
        ("AssertionError", mine("check(out)"), CHECK),
        ("AssertionError", mine("check(grad)"), CHECK),
    ),
    "two bare asserts in torch": (
        ("AssertionError", torchs("assert spec.mesh is not None")),
        ("AssertionError", torchs("assert spec.shape is not None")),
    ),
    "two errors of one function in torch": (
        ("RuntimeError: unsupported placement", torchs("raise E(")),
        ("RuntimeError: mesh has no process group", torchs("raise E(")),
    ),
    "backward": (
        ("RuntimeError: Trying to backward through the graph a second time", *BACKWARD),
        ("RuntimeError: element 0 of tensors does not require grad", *BACKWARD),
    ),
    "operators": (
        ("RuntimeError: Expected all tensors to be on the same device", *OP),
        ("RuntimeError: Expected all tensors to have the same dtype", *OP),
    ),
    "unimplemented": (
        ("Unsupported: call_function BuiltinVariable(zip) [ListVariable()] {}", *DYNAMO),
        ("Unsupported: data dependent operator: aten._local_scalar_dense.default", *DYNAMO),
    ),
    "one category of graph break": (
        ("Unsupported: Unsupported method call\n  Explanation: no method `pop` of `Bag`", *DYNAMO),
        ("Unsupported: Unsupported method call\n  Explanation: no method `add` of `Bag`", *DYNAMO),
    ),
    "another operator": (
        (
            "NotImplementedError: Operator aten.alias.default has no sharding strategy",
            torchs("raise"),
        ),
        (
            "NotImplementedError: Operator aten.flip.default has no sharding strategy",
            torchs("raise"),
        ),
    ),
    "another attribute": (
        ("AttributeError: module 'torch' has no attribute 'compile'", MAIN),
        ("AttributeError: module 'torch' has no attribute 'export'", MAIN),
    ),
    "Python's own words in two places": (
        ("IndexError: list index out of range", torchs("specs[0]")),
        ("IndexError: list index out of range", ("torch/fx/node.py", "copy", "args[1]")),
    ),
    "numeric keys of two tables": (
        ("KeyError: 232", torchs("offsets[n]")),
        ("KeyError: 232", torchs("blocks[n]")),
    ),
    "another type": (("ValueError: boom", MAIN), ("RuntimeError: boom", MAIN)),
    "numbered by the script": (
        ("RuntimeError: the first bug", mine("raise RuntimeError(why)")),
        ("RuntimeError: the second bug", mine("raise RuntimeError(why)")),
    ),
}


@pytest.mark.parametrize("name", SAME)
def test_the_same(name):
    a, b = (failure(*parts) for parts in SAME[name])
    assert same(a, b) and same(b, a)


@pytest.mark.parametrize("name", DIFFERENT)
def test_different(name):
    a, b = (failure(*parts) for parts in DIFFERENT[name])
    assert not same(a, b) and not same(b, a)


def test_matches_searches_the_type_the_whole_message_and_the_wrappers(logs):
    (resume,) = read_log(logs / "resume-2.9.0.txt")
    (branch,) = read_log(logs / "branch-2.16.0.txt")
    assert matches(r"^KeyError: \d+", resume)
    assert matches("InternalTorchDynamoError: KeyError", resume)
    assert matches(r"torch\._dynamo\.exc\.Unsupported: Data", branch)
    assert matches("attempted to jump", branch)
    assert not matches("block_target_offset_remap", resume)


def test_credentials_do_not_reach_a_signature():
    url = "https://me:hunter2@example.com/data"
    assert "hunter2" not in repr(failure(f"OSError: cannot fetch {url}", mine(f"get('{url}')")))
