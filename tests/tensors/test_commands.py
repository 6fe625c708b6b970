"""`bisect diverge` and `--parity` as they are typed, on stand-in wheels, which have no tensors."""

import pytest

from torchbisect import config
from torchbisect.cli.session import plans_for
from torchbisect.model.errors import UsageError
from torchbisect.model.records import cell_text
from torchbisect.request import Request

CONFIG = """
    torch: [2.8.0]
    repros:
      train:
        script: train.py
        axes: {tp: [1, 2], ac: [none, full], dtype: [fp32, bf16]}
        exclude: [{tp: 2, ac: full, dtype: bf16}]
"""
PRINTS = """
    import os
    print("loss=1.0", "norm=3.0")
    print("loss=0.5", "norm=%s" % (2.5 if os.environ["BISECT_FUSED"] == "on" else 2.0))
"""


def cells(site, words):
    site.write("train.py", "")
    site.write("matrix.yaml", CONFIG)
    with site.entered():
        plans = plans_for(Request.from_argv(["diverge", *words]), config.load(None))
    return [[cell_text(job.cell) for job in plan.jobs] for plan in plans]


@pytest.mark.parametrize("bad", ["tp=2,ac=full", "tp=2 ac=full", " tp = 2, ac=full,"])
def test_an_axis_that_a_side_leaves_out_has_its_first_value(laptop, bad):
    assert cells(laptop, ["train", "--bad", bad]) == [
        ["tp=1 ac=none dtype=fp32"],
        ["tp=2 ac=full dtype=fp32"],
    ]


def test_set_makes_a_pair_for_each_value_that_both_sides_can_run(laptop):
    words = ["train", "--good", "ac=full", "--bad", "tp=2,ac=full", "--set", "dtype=bf16,fp32"]
    assert cells(laptop, words) == [["tp=1 ac=full dtype=fp32"], ["tp=2 ac=full dtype=fp32"]]


@pytest.mark.parametrize("sides", [[], ["--good", "torch==2.8", "--bad", "2.9.0+cpu"]])
def test_with_no_cell_in_a_side_every_cell_is_compared(laptop, sides):
    assert list(map(len, cells(laptop, ["train", *sides]))) == [7]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--good tp=1,2 --bad tp=2", "is not one side"),
        ("--good tp=1,tp=2", "give tp one value"),
        ("--bad tp=", "give tp one value"),
        ("--good 2.8,2.9 --bad 2.10", "is not one side"),
        ("--good 2.8.0", "only one side names a build"),
        ("--good 2.8 --bad 2.9 --torch 2.9", "both name one"),
        ("--bad tpp=2", "unknown axis 'tpp'"),
        ("--bad tp=1", "both sides are tp=1"),
        ("--bad tp=2 --set tp=4", "both a side and --set give tp"),
        ("--bad tp=2 --depth line", "No such option"),
    ],
)
def test_bad_sides_get_one_message(laptop, words, message):
    with pytest.raises(UsageError, match=message):
        cells(laptop, ["train", *words.split()])


def test_a_job_with_no_model_is_not_said_to_agree(site):
    site.release("2.8.0")
    site.write("plain.py", "import torch\nprint('loss=1')")
    run = site.json("diverge", "plain.py", "--good", "a=1", "--bad", "a=2", code=3)
    [finding] = run["findings"]
    assert (run["command"], finding["kind"]) == ("diverge", "inconclusive")
    assert finding["stopped_because"].startswith("no tensor was compared")
    assert site.json("resume", code=3)["probes"] == run["probes"] == 2
    refused = site.bisect("diverge", "plain.py", "--good", "2.8", "--bad", "2.8.0", code=2)
    assert "are the same" in refused.stderr


def test_parity_holds_each_cell_to_the_first_in_every_named_value(site):
    site.release("2.8.0")
    site.write("r.py", PRINTS)
    words = ("run", "r.py", "--set", "fused=off,on")
    site.json(*words, "--parity", "loss", code=0)
    first, second = site.json(*words, "--parity", "loss,norm", code=1)["results"]
    assert first["status"] == "pass"
    assert second["signature"]["message"].startswith("norm is 2.5 at step 2, against 2 in the")
    assert "--set fused=off,on --parity loss,norm" in site.here("show")
    alone = site.bisect("run", "r.py", "--set", "fused=on", "--parity", "loss", code=2)
    assert "only the baseline cell" in alone.stderr


def test_parity_of_tensors_is_not_green_without_any(site):
    site.release("2.8.0")
    site.write("r.py", PRINTS)
    run = site.json("run", "r.py", "--set", "fused=off,on", "--parity", "tensors", code=3)
    assert "no tensor in common" in run["results"][1]["reason"]
