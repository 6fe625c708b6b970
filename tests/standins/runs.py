"""Stored runs, made up for the tests of reports and comments."""

import hashlib
import itertools
from dataclasses import replace

from torchbisect.model.builds import Build
from torchbisect.model.records import (
    Compared,
    Culprit,
    Curve,
    Finding,
    Frame,
    LeftOut,
    Location,
    Outcome,
    Parting,
    Result,
    Run,
    Signature,
    Step,
    Stop,
    TensorPlace,
)


def sha(text):
    return hashlib.sha1(ascii(text).encode()).hexdigest()


def build(label):
    return Build("release", label, f"{label}+cu128", "3.11", "cpu", "cu128", sha(label))


def signature(type, message, function="forward"):
    frames = (Frame(f"torch/{function}.py", function, f"raise {type}(text)"),)
    traceback = (
        "Traceback (most recent call last):\n"
        f'  File "torch/{function}.py", line 7, in {function}\n{type}: {message}\n'
    )
    identity = sha(ascii((type, message)))[:12]
    return Signature(identity, "exception", type, message, (0,), frames, traceback)


WRONG = signature("AssertionError", "loss differs from the unsharded model's", "check")
VIEW = signature("RuntimeError", "\nview size is not compatible with input\nUse reshape.", "view")
RECOMPUTE = signature("CheckpointError", "Recomputed values have different metadata", "unpack")


def result(cell, label="2.9.0", failure=None, *, repro="train", outcome=(), **fields):
    details = {"status": "fail" if failure else "pass", "seconds": 1.5, **dict(outcome)}
    signatures = (failure,) if failure else ()
    return Result(
        repro, cell, Outcome(build=build(label), signatures=signatures, **details), **fields
    )


def run(results=(), **fields):
    defaults = {"id": "r1", "command": "run", "argv": ("run",), "cwd": ".", "started": 1.79e9}
    defaults |= {"config": "matrix.yaml", "state": "finished", "seconds": 75.0, "probes": 9}
    return Run(results=tuple(results), **defaults | fields)


def cells(**axes):
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def regression(**fields):
    cell = {"cp": "2", "compile": "aot_eager", "ac": "full", "dispatch": "mode"}
    changes = {f"nvidia-lib{n}-cu12": ("12.6", "12.8") for n in range(15)}
    finding = Finding(
        "train",
        cell,
        "regression",
        WRONG,
        cause="torch",
        before="2.8.0",
        after="2.9.0",
        before_build=build("2.8.0"),
        after_build=build("2.9.0"),
        package_changes={**changes, "triton": ("3.4.0", "3.5.0")},
        untested=("2.8.1",),
        commit_range=(sha("2.8.0"), sha("2.9.0")),
        compare_url="https://github.com/pytorch/pytorch/compare/v2.8.0...v2.9.0",
        fails_when="compile=aot_eager and ac!=none and dispatch=mode",
        confidence=0.9996,
        stop=Stop("unavailable", "there is no nightly index"),
        cells=(cell, cell | {"ac": "selective"}),
        workaround=cell | {"dispatch": "patch"},
        layer="aot_eager",
        trail=(
            Step("2.7.0", "release", ("pass",)),
            Step("2.7.1", "release"),
            Step("2.8.0", "release", ("pass", "pass")),
            Step("2.8.1", "release", ("other",), note="ImportError: no module named triton"),
            Step("2.9.0", "release", ("target", "target")),
            Step("2.9.1", "release"),
            Step("2.10.0", "release", ("target",)),
        ),
        repeat="bisect start train --set cp=2 --set compile=aot_eager --set ac=full"
        " --set dispatch=mode --good 2.8.0 --bad 2.9.0",
    )
    return replace(finding, **fields)


CULPRIT = Culprit(
    sha("culprit"),
    "[dynamo] Offer operators to modes (#1234)",
    1234,
    ("torch/_dynamo/variables/torch.py",),
    "https://github.com/pytorch/pytorch/pull/1234",
    "--- a/torch.py\n+++ b/torch.py\n@@ -1 +1 @@\n-return trace(body)\n+return mode(body)\n",
)


def matrix(**fields):
    """18 cells on three builds: one regression, one old failure and one known failure."""
    axes = {"cp": "12", "compile": ("none", "aot_eager"), "ac": ("none", "full", "selective")}
    every = cells(**axes, dispatch=("patch", "mode"))
    results = []
    for label, cell in itertools.product(("2.8.0", "2.9.0", "2.10.0"), every):
        if (cell["cp"], cell["dispatch"]) == ("1", "mode"):
            continue
        failure, extra = None, {}
        if cell["dispatch"] == "mode" and cell["ac"] != "none":
            if cell["compile"] == "aot_eager":
                failure = WRONG if label != "2.8.0" else None
                extra = {"change": "new", "previous": "2.8.0"} if label == "2.9.0" else {}
            elif cell["ac"] == "full":
                failure, extra = RECOMPUTE, {"expected": True, "known": "by design"}
            else:
                failure = VIEW
        metrics = {"loss": 558.8 if failure else 556.2}
        results.append(result(cell, label, failure, outcome={"metrics": metrics}, **extra))
    defaults = {
        "rules": {f"train/{WRONG.id}": "compile=aot_eager and ac!=none and dispatch=mode"},
        "left_out": (LeftOut("train", {"cp": "3"}, "3 does not divide the sequence"),),
        "argv": ("run", "train", "--torch", "2.8.0,2.9.0,latest"),
    }
    return run(results, **defaults | fields)


def saying(text):
    """A run with this text in every place that holds a user's or a repro's words."""
    failure = replace(signature(text, text), traceback=text)
    cell = {"axis": text, text: "1"}
    place = Location(text, text, 1, text, text)
    commit = Culprit(sha("c"), text, None, (text,), text, text, None, (place,), text, text)
    finding = regression(
        repro=text,
        cell=cell,
        signature=failure,
        before=text,
        culprit=commit,
        suspects=(place,),
        parting=Parting("line", text, text, text),
        untested=(text,),
        package_changes={text: (text, None)},
        fails_when=text,
        workaround={"axis": text + "x"},
        stop=Stop("errors", text),
        notes=(text,),
        compare_url=text,
        trail=(Step(text, "release", ("other",), (text,), text),),
        repeat=text,
    )
    moved = {text: (text, 1.0)}
    results = [
        result(cell, text, failure, repro=text, change="new", previous=text + "x", moved=moved),
        result(cell | {"axis": "b"}, text, repro=text, known=text, outcome={"metrics": {text: 1}}),
        result(cell, "2.8.0", repro=text, outcome={"status": "error", "reason": text}),
    ]
    return run(
        results,
        findings=(finding,),
        notes=(text,),
        left_out=(LeftOut(text, cell, text),),
        rules={f"{text}/{failure.id}": text},
        argv=("run", text),
    )


def divergence():
    """A finished `bisect diverge`, whose source line is markup."""
    frames = (
        Frame("model.py", "", "scores = q @ k <b>/ width</b>", 88),
        Frame("model.py", "", "", 120),
    )
    place = TensorPlace(
        2, "forward", "layers.2", 0.29, 3e-7, None, "aten.div", "whose inputs agree", frames
    )
    heat = {"layers.1": (0.0, 0.4, 0.3), "layers.2": (9.7e5, None, 50.0)}
    curves = (Curve("loss", (4.5, 4.1), (4.5, 4.3)),)
    finding = Finding(
        "train",
        {"tp": "2"},
        "changed",
        before="2.9.0",
        after="2.9.0",
        before_build=build("2.9.0"),
        after_build=build("2.9.0"),
        parting=Parting("values", "step 2, in the forward of layers.2", "", "", place),
        compared=Compared(("tp=1", "tp=2"), {"tp": "1"}, 2, 40, 0.4, (), curves, (2,), heat),
    )
    return run(command="diverge", argv=("diverge", "train.py"), findings=(finding,))
