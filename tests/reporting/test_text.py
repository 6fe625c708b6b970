from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from standins.runs import WRONG
from torchbisect.model.text import excerpt, headline, plain, step

PIECES = [":", "::", "#", "##", "[", " ", "\n", "\r", "\x1b[0m", "\x1b", "\u200b", "\xa0", "a"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("\x1b[31mred\x1b[0m", "red"),
        ("\x1b]0;title\x07text", "text"),
        ("10%\r20%\r\ndone", "10%\n20%\ndone"),
        ("a\x00b\u202ec\udcff", r"a\x00b\u202ec\udcff"),
        ("at::Tensor größe 損失", "at::Tensor größe 損失"),
        ("ok\n  ::error::x", "ok\n  : :error::x"),
        ("https://ada:hunter2@host/simple", "https://****@host/simple"),
        ("ghp_" + "a" * 18 + "\x1b[0m" + "a" * 18, "****"),
    ],
)
def test_plain(text, expected):
    assert plain(text) == expected


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(st.sampled_from(PIECES)).map("".join))
def test_no_mix_of_pieces_is_a_workflow_command(text):
    cleaned = plain(text)
    assert "##[" not in cleaned
    assert not any(line.strip().startswith("::") for line in cleaned.splitlines())
    assert cleaned.replace("\n", "").isprintable()
    assert plain(cleaned) == cleaned


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("\n=====\nreal words\nmore", "AssertionError: real words"),
        ("", "AssertionError"),
        ("backend raised:\nKeyError: 3\nhint", "AssertionError: backend raised: KeyError: 3"),
        ("word " * 12 + "end\nof it.\nHint", "AssertionError: " + "word " * 12 + "end of it."),
    ],
)
def test_headline_is_the_first_line_that_says_something(message, expected):
    assert headline(replace(WRONG, message=message)) == expected


def test_excerpt_keeps_both_ends():
    assert excerpt("\n".join(map(str, range(100))), 4) == "0\n[96 lines left out]\n97\n98\n99"


def test_step_tells_close_values_apart():
    assert step(1.00000001, 1.00000002) == "1.00000001 -> 1.00000002"
    assert step(10.0, 14.0) == "10 -> 14 (+40.0%)"
    assert step(0.0, "nan") == "0 -> nan"
