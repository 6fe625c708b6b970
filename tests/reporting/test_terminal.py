import io

import pytest
from rich.console import Console

from standins.runs import CULPRIT, WRONG, cells, matrix, regression, result, run, saying, sha
from torchbisect.model.records import Finding, MetricStep
from torchbisect.reports.terminal import print_run


def printed(record, against=None, width=80, encoding="utf-8"):
    file = io.TextIOWrapper(io.BytesIO(), encoding)
    print_run(record, Console(file=file, width=width, force_terminal=False), against)
    return file.buffer.getvalue().decode(encoding)


def flat(record, **kwargs):
    return " ".join(printed(record, **kwargs).split())


def search(*findings, **fields):
    return run(command="start", findings=findings, **fields)


def test_a_regression_reads_as_a_bug_report():
    finding = regression(culprit=CULPRIT, evidence="overlay", failure_rate=0.3)
    text = flat(search(finding))
    for expected in (
        f"last good 2.8.0+cu128, commit {sha('2.8.0')[:12]}",
        f"first bad 2.9.0+cu128, commit {sha('2.9.0')[:12]}",
        f"fails when {finding.fails_when}",
        "nearest cell passes with dispatch=patch",
        f"Offer operators to modes PR 1234 {CULPRIT.url} files {CULPRIT.files[0]} evidence overlay",
        "untested 2.8.1 also seen 2.8.1: ImportError",
        "triton 3.4.0 -> 3.5.0, 15 nvidia packages",
        "confidence 99.9%",
        "about 30% of runs",
        "+return mode(body)",
    ):
        assert expected in text
    narrow = printed(search(finding), width=40)
    assert finding.repeat in narrow
    assert finding.compare_url in narrow


def test_a_fix_a_metric_and_candidates():
    text = flat(
        search(
            regression(kind="fix", candidates=(CULPRIT.commit, sha("b")), commits=(CULPRIT,)),
            regression(signature=None, metric=MetricStep("ms", 10.0, 14.0, 0.2)),
        )
    )
    assert "last bad 2.8.0" in text
    assert f"candidates {CULPRIT.commit[:12]} [dynamo] Offer" in text
    assert sha("b")[:12] in text
    assert "culprit" not in text
    assert "ms 10 -> 14 (+40.0%), noise 0.2" in text


@pytest.mark.parametrize(
    ("record", "verdict"),
    [
        (search(regression()), "Found a regression between 2.8.0 and 2.9.0."),
        (
            search(regression(cause="machine")),
            "Found a regression caused by the machine, not torch.",
        ),
        (
            search(regression(cause="package", package="triton")),
            "Found a regression caused by triton, between torch 2.8.0 and 2.9.0.",
        ),
        (search(regression(kind="always_failing")), "No change was located: fails at both ends"),
        (search(Finding("r", {}, "inconclusive")), "No change was located: inconclusive."),
        (search(state="interrupted"), "Interrupted; so far no change was located."),
        (run(), "No cell was tested."),
        (run([result({}, outcome={"status": "error"})]), "No cell was tested (1 not run because"),
        (run(map(result, cells(a="12"))), "All 2 cells passed on 2.9.0."),
        (run([result({}, failure=WRONG, change="still")]), "1 of 1 cell failed on 2.9.0, none of"),
        (matrix(), "7 of 54 results failed on 3 builds, 2 of them new (3 failed as expected)."),
    ],
)
def test_the_verdict_comes_first(record, verdict):
    assert flat(record).startswith(verdict)


def test_a_search_of_another_package_names_the_torch_that_was_held():
    held = {"before": "0.2.1", "after": "0.2.2", "before_build": regression().after_build}
    text = flat(
        search(regression(cause="package", package="torchtitan", torch_is_held=True, **held))
    )
    assert text.startswith("Found a regression in torchtitan between 0.2.1 and 0.2.2.")
    assert "last good 0.2.1, with torch 2.9.0+cu128 first bad 0.2.2" in text


def test_the_table():
    assert (
        "train\n"
        "  cells  cp  compile    ac              dispatch  2.8.0    2.9.0    2.10.0\n"
        "      1  2   none       selective       mode      FAIL A   FAIL A   FAIL A\n"
        "      2  2   aot_eager  full,selective  mode      pass     FAIL B   FAIL B\n"
        "      1  2   none       full            mode      known C  known C  known C\n"
        "     14  all others                               pass     pass     pass\n"
    ) in printed(matrix())


def test_many_axes_and_builds_fit_80_columns():
    every = cells(**{f"a_long_axis_{n}": ("on", "off") for n in range(6)})
    labels = [f"2.{n}.0" for n in range(14)]
    results = [result(c, b, WRONG if c is every[0] else None) for b in labels for c in every]
    lines = printed(run(results)).splitlines()
    assert max(len(line) for line in lines if "bisect run" not in line) <= 80
    assert sum(line.count("FAIL A") for line in lines) == 14


def test_what_was_not_tested_and_what_now_passes():
    results = [
        result({"n": "1"}, known="fixed upstream", change="fixed"),
        result({"n": "2"}, outcome={"status": "error", "reason": "no room on the disk"}),
        result({"n": "3"}, outcome={"status": "skip", "reason": "needs a GPU"}),
    ]
    text = flat(run(results, state="out_of_budget", left_out=matrix().left_out))
    assert "What changed - Known failure now passes (fixed upstream): train on 2.9.0" in text
    assert "no room on the disk: train on 2.9.0 (1 cell with n=2)" in text
    assert "needs a GPU: train on 2.9.0 (1 cell with n=3)" in text
    assert "cp=3: 3 does not divide the sequence" in text
    assert "bisect resume r1" in text


def test_against():
    base = run([result({"n": "1"}, outcome={"metrics": {"ms": 2.0}}), result({"n": "2"})], id="b")
    head = run([result({"n": "1"}, failure=WRONG, outcome={"metrics": {"ms": 3.0}})])
    text = flat(head, against=base)
    assert "Compared with run b - New failure (A): train on 2.9.0" in text
    assert "ms 2 -> 3 (+50.0%)" in text
    assert "Only in that run: 1 cell" in text
    assert "No cell differs" in flat(base, against=base)


@pytest.mark.parametrize("width", [40, 57, 80])
def test_text_stays_text(width):
    words = "[bold]x[/] :smile: \x1b[2J ##[group]" + " ::error::wrapped" * 9 + "\n::warning::"
    text = printed(saying(words), width=width)
    assert "[bold]x[/] :smile:" in text
    assert "\x1b" not in text
    assert "##[" not in text
    assert [line for line in text.splitlines() if line.strip().startswith("::")] == []


def test_a_console_that_is_not_utf8():
    assert "gr??e" in printed(saying("größe"), encoding="ascii")
