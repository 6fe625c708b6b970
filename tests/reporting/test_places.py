"""Lines, suspects and old failures in the reports."""

import io

import pytest
from rich.console import Console

from standins.runs import WRONG, regression, run
from torchbisect.model.records import Culprit, Location, Parting
from torchbisect.reports.markdown import render_markdown
from torchbisect.reports.page import render_html
from torchbisect.reports.terminal import print_run

BLAME = "https://github.com/pytorch/pytorch/blame/abc/torch/ops.py#L"
LINES = Culprit(
    files=("torch/ops.py",),
    locations=tuple(Location("torch/ops.py", "Op.call", n, "", f"{BLAME}{n}") for n in (12, 7, 30)),
    context="     11  def call(self):\n>    12      if x < 1:  # ```\n",
    diff="-    if x < 1:\n",
    proof="undo",
    applies_to="2.9.0",
)


def terminal(record):
    file = io.StringIO()
    print_run(record, Console(file=file, width=120))
    return file.getvalue()


def search(*findings):
    return run(command="start", findings=findings)


@pytest.mark.parametrize("render", [terminal, render_markdown, render_html])
def test_the_place_and_its_lines_come_before_the_failure(render):
    text = render(search(regression(level="line", culprit=LINES)))
    order = ["Op.call", "torch/ops.py:12", "lines 7 and 30", "def call(self)", "differs from"]
    assert sorted(order, key=text.index) == order
    assert all(said in text for said in ("undoing these lines", f"{BLAME}12", "patch -p1"))
    assert ("x < 1" in text) == (render is not render_html)


@pytest.mark.parametrize("render", [terminal, render_markdown, render_html])
def test_suspects_are_plainly_unproven(render):
    suspects = (Location("torch/ops.py", "Op.call", 12, "it is in the traceback"),)
    parting = Parting("operator", "operator 3", "aten.slice", "aten.alias")
    text = render(search(regression(suspects=suspects, parting=parting)))
    order = ["regression between", "aten.alias", "none of these is proven", "Op.call", "traceback"]
    assert sorted(order, key=text.index) == order


@pytest.mark.parametrize("render", [terminal, render_markdown])
def test_a_failure_at_both_ends_takes_two_lines_beside_a_real_finding(render):
    def lines(*findings):
        return len([line for line in render(search(*findings)).splitlines() if line])

    old = regression(kind="always_failing", signature=WRONG, fails_when="ac=full")
    assert lines(regression(), old) == lines(regression()) + 2
    assert lines(old) > 8
