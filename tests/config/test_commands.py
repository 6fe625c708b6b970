"""Words and placeholders."""

import json
import os
import subprocess

import pytest

from torchbisect_workers.types import OUT_MARK

AWKWARD = ["a b", "; echo no", "$(echo no)", "`echo no`", "it's", '"', "{out}", "*", "\\", ""]


def commands(folder, command, **rest):
    return [job.commands for job in folder.plan(json.dumps({"command": command, **rest})).jobs]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("""x 'a b' "c;d" e\\ f '&&' a#b # note""", [("x", "a b", "c;d", "e f", "&&", "a#b")]),
        ("x \\\n  --one \\\n  --two\n\n# it's a note\ny\n", [("x", "--one", "--two"), ("y",)]),
        ("x \\ --folded", [("x", "--folded")]),
        ("x -c 'one\ntwo'", [("x", "-c", "one\ntwo")]),
        ("N=1 x", [("env", "N=1", "x")]),
        (
            """x '{"a": {"b": 1}}' ${H} a{3} {{out}}""",
            [("x", '{"a": {"b": 1}}', "${H}", "a{3}", "{out}")],
        ),
        ("x --to={out}/a {world_size}", [("x", f"--to={OUT_MARK}/a", "1")]),
    ],
)
def test_splitting(folder, text, expected):
    assert commands(folder, text) == [tuple(expected)]


def test_a_plain_value_is_always_one_word(folder):
    found = commands(folder, "x {v} --v={v}", axes={"v": AWKWARD})
    assert found == [(("x", value, f"--v={value}"),) for value in AWKWARD]


def test_a_labels_text_may_be_empty_or_several_words(folder):
    axes = {"mode": {"off": "", "on": "--log '{out}/a b' -n {n}"}, "n": "1 2"}
    assert commands(folder, "x {mode}", axes=axes) == [
        (("x",),),
        (("x", "--log", f"{OUT_MARK}/a b", "-n", "1 2"),),
    ]


def test_set_cannot_give_a_label_new_text(folder):
    message = folder.refusal("command: x {mode}\naxes: {mode: {fast: -f}}", sets=("mode=--other",))
    assert "mode has no value '--other'" in message


def test_a_shell_that_the_command_starts_never_parses_a_value(folder):
    script = """printf '%s|' {v} "<{v}>" '<{v}>' {out}"""
    body = {"command": "bash -ec " + json.dumps(script), "axes": {"v": AWKWARD}}
    for job in folder.plan(json.dumps(body)).jobs:
        env = {**os.environ, **job.env, "BISECT_OUT": "/a b"}
        printed = subprocess.check_output(job.commands[0], env=env, text=True)
        assert printed == "{0}|<{0}>|<{0}>|/a b|".format(job.cell["v"])


def test_a_command_after_two_dashes_keeps_its_words(folder):
    [plan] = folder.plans(command=("x", "a b", "&&", "{n}"), sets=("n=1", "unused=2"))
    assert plan.jobs[0].commands == (("x", "a b", "&&", "1"),)


def test_a_scripts_args(folder):
    [job] = folder.plan("script: a.py\nargs: --n {n} 'b c'\naxes: {n: 1}").jobs
    assert (job.repro.script.name, job.commands) == ("a.py", (("--n", "1", "b c"),))
    assert folder.plan("script: a.py").jobs[0].commands == ()


@pytest.mark.parametrize(
    ("text", "mode"), [("#!/bin/sh\n", 0o755), ("#!/usr/bin/env bash\n", 0o644), ("", 0o644)]
)
def test_a_shell_script_by_path_runs_as_a_command(folder, text, mode):
    folder.write("-check it.sh", f"{text}exit 125\n").chmod(mode)
    [plan] = folder.plans(repros=("-check it.sh",))
    assert plan.repro.script is None
    assert subprocess.run(plan.jobs[0].commands[0]).returncode == 125


def test_set_can_name_any_value_of_the_config(folder):
    text = "script: a.py\naxes: {shape: ['2,3', '', '4']}"
    assert folder.cells(text, sets=("shape=2,3", "shape=")) == ["2,3", ""]
