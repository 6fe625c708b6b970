"""A stored outcome answers only the very same question."""

from contextlib import closing
from dataclasses import replace

import pytest

from torchbisect import config
from torchbisect.cli.wiring import Wiring
from torchbisect.model.options import SearchOptions, Selection
from torchbisect.model.plans import Probe
from torchbisect.model.records import Signature
from torchbisect.probes import shell_variables
from torchbisect.store import Store
from torchbisect_workers.types import Observed

CONFIG = """
repros:
  script: {script: repro.py, axes: {mode: [a, b]}, timeout: 60}
  undeclared: {command: python repro.py}
  declared: {command: python repro.py, files: [repro.py]}
"""
NOTHING = Observed((), (), 0)
HANG = Signature("id", "timeout", "Timeout", "")


@pytest.fixture
def world(laptop):
    laptop.release("2.8.0")
    laptop.release("2.9.0")
    laptop.package("extra", "1.0")
    laptop.write("matrix.yaml", CONFIG)
    laptop.write("repro.py", "import os, torch, helper; os.environ.get('MY_KNOB')")
    laptop.write("helper.py", "")
    with laptop.entered():
        yield laptop


def ask(world, keep=None, *, run="later", build="2.8.0", settings=None, probe=None, **selection):
    """Whether the store answers. With `keep`, an outcome with those fields is stored first."""
    selection = Selection(**{"repros": ("script",), **selection})
    (plan,) = config.plan(config.load(), selection)
    settings = world.settings(**settings or {})
    with closing(Wiring(settings, SearchOptions(), Store(world.home), run)) as wiring:
        prober, catalog = wiring.prober, wiring.context(plan.repro).catalog
        asked = Probe(plan.jobs[0], catalog.resolve(build), **probe or {})
        pending = prober.cache.keyed(asked)
        pending.env = prober.environments.spec(plan.repro, asked.build)
        if keep is not None:
            prober.cache.keep(pending, replace(pending.unrun("pass", ""), **keep), NOTHING)
        return prober.cache.known(pending) is not None


def test_every_part_of_the_question_must_match(world, monkeypatch):
    ask(world, {}, run="first")
    assert ask(world)
    assert not ask(world, build="2.9.0")
    assert not ask(world, requirements=("extra",))
    assert not ask(world, sets=("mode=b",))
    assert not ask(world, ranks=2)
    assert not ask(world, settings={"launcher": "torchrun"})
    assert not ask(world, settings={"rerun": True})
    for repeat in ({"attempt": 1}, {"cold": True}, {"alone": True}, {"fresh": True}):
        assert not ask(world, probe=repeat)
    for name, matters in (("TORCH_LOGS", True), ("MY_KNOB", True), ("EDITOR", False)):
        with monkeypatch.context() as patch:
            patch.setenv(name, "1")
            assert ask(world) != matters
    with monkeypatch.context() as patch:
        patch.setattr("platform.freedesktop_os_release", lambda: {"ID": "another"})
        assert not ask(world)
    world.write("helper.py", "EDITED = True")
    assert not ask(world)


def test_the_memory_limit_must_match(world, monkeypatch):
    ask(world, {}, run="first")
    monkeypatch.setenv("TORCHBISECT_MEMORY_LIMIT", "2GB")
    assert not ask(world) and not ask(world, run="first")


def test_errors_are_never_reused(world):
    assert not ask(world, {"status": "error"})


def test_a_timeout_is_not_reused_under_a_longer_limit(world):
    ask(world, {"status": "fail", "signatures": (HANG,), "seconds": 60.1}, run="first")
    assert [ask(world, timeout=limit) for limit in (30, 60, 61)] == [True, True, False]


def test_a_slow_pass_is_not_reused_under_a_shorter_limit(world):
    ask(world, {"seconds": 40}, run="first")
    assert [ask(world, timeout=limit) for limit in (30, 600)] == [False, True]


def test_a_command_is_reused_only_with_declared_inputs_or_on_resuming(world):
    for name in ("declared", "undeclared"):
        ask(world, {}, run="first", repros=(name,))
    assert ask(world, repros=("declared",))
    assert not ask(world, repros=("undeclared",))
    assert ask(world, repros=("undeclared",), run="first")


def test_what_describes_this_machine_is_not_sent_to_another():
    variables = {"LD_LIBRARY_PATH": "/x", "NCCL_DEBUG": "INFO", "HF_TOKEN": "t", "MY_TOKEN": "t"}
    sent = shell_variables.passed_on(variables, ["HF_TOKEN"], {"MY_TOKEN"}, same_machine=False)
    assert sent == {"NCCL_DEBUG": "INFO", "HF_TOKEN": "t"}
    assert shell_variables.without_secrets(sent) == {"NCCL_DEBUG": "INFO", "HF_TOKEN": ""}


@pytest.mark.parametrize("name", ["OPENBLAS_CORETYPE", "DNNL_MAX_CPU_ISA", "KMP_AFFINITY"])
def test_a_variable_that_tunes_a_native_library_counts(name):
    assert shell_variables.passed_on(
        {name: "x", "EDITOR": "ed"}, [], set(), same_machine=False
    ) == {name: "x"}
