import json

import pytest

from standins.runs import divergence
from torchbisect.reports import render


def test_markdown_leads_with_the_place():
    text = render(divergence(), "markdown")
    assert "`tp=2` first differs from `tp=1` at step 2, in the forward of layers.2" in text
    order = [text.index(words) for words in ("model.py:88", "aten.div", "3e-07", "40 tensors")]
    assert order == sorted(order)


def test_json_has_the_place_in_parting():
    [finding] = json.loads(render(divergence(), "json"))["findings"]
    wanted = {"step": 2, "phase": "forward", "name": "layers.2", "operator": "aten.div"}
    wanted |= {"file": "model.py", "line": 88, "relative": 0.29, "noise": 3e-7, "factor": None}
    assert finding["parting"].items() >= wanted.items()
    assert finding["compared"]["good_cell"] == {"tp": "1"}


@pytest.mark.parametrize("kind", ["junit", "html"])
def test_every_other_format_has_the_line(kind):
    assert "model.py:88" in render(divergence(), kind)
