"""The good and the bad version, in the ways that people say them."""

import pytest

from torchbisect.failures.triage import read_report

ERROR = "\n\nRuntimeError: the kiln is cold\n"
OLD_IS_GOOD = [
    "Works on torch 2.6, fails on 2.7.",
    "It fails on torch 2.7 but not on 2.6",
    "This passes with PyTorch v2.6 and crashes with v2.7!",
    "Torch 2.6 works and it crashes on 2.7",
    "PyTorch 2.6 is fine but 2.7 isn't",
    "On torch 2.6, it works, on 2.7, it hangs.",
    "It doesn't work in torch 2.7. There is no error in torch 2.6.",
    "It stopped working in torch 2.7; I cannot reproduce it with 2.6.",
    "After upgrading from torch 2.6 to 2.7, the loss is NaN.",
    "We upgraded PyTorch from 2.6 to 2.7.",
    "PyTorch regression between 2.6 and 2.7",
    "[torch regression 2.6 -> 2.7] wrong gradient",
    "Broken since torch 2.7. Downgrading to 2.6 fixes it.",
    "The error goes away with torch==2.6 and comes back as a crash with torch==2.7",
    "torch 2.7 is much slower than 2.6",
    "Last good torch: 2.6\nFirst bad torch: 2.7",
    "torch good: 2.6 bad: 2.7",
    "Works in torch 2.4, 2.5 and 2.6, and fails in 2.7 and 2.8.",
    "torch 2.5 and 2.6 work, 2.7 and 2.8 fail",
    "It worked on\n2.6 but it no longer works on\ntorch 2.7.",
    "Works with torch:\n- 2.5\n- 2.6\n\nFails:\n- 2.7\n",
    "| torch | result |\n|---|---|\n| 2.5 | ✅ |\n| 2.6 | pass |\n| 2.7 | ❌ |",
    "| torch | 2.6 | 2.7 |\n|-|-|-|\n| compiled | OK | wrong |",
    "```python\ntorch.tensor([2.5])  # works on torch 2.6\nf(x, 2.4)  # fails on torch 2.7\n```",
    "pip install torch==2.6  # works\npip install torch==2.7  # fails",
    "**torch 2.6**: OK\n**torch 2.7**: segfault",
    "It raises on torch 2.7 (it ran without errors on 2.6).",
    "Fails with torch 2.7 and NCCL 2.21.5, works with torch 2.6 and deepspeed 2.1.",
    "Works on torch 2.6 and fails on 2.7. It will be fixed in 2.9. Does it work on 2.8?",
    "Works on torch 2.6, fails on 2.7, and is fixed in 2.9.",
]


@pytest.mark.parametrize(
    ("text", "good", "bad"),
    [
        *((text, "2.6", "2.7") for text in OLD_IS_GOOD),
        ("Fine on 2.6.0.\n\nPyTorch version: 2.7.1+cu126", "2.6.0", "2.7.1"),
        ("Fine on 2.6, broken on 2.7.\n\nPyTorch version: 2.7.0+cpu", "2.6", "2.7.0"),
        ("Fine on 2.6.0, broken on 2.7.0.\n\nPyTorch version: 2.6.0", "2.6.0", "2.7.0"),
        ("ok in torch 2.9.1, fails in 2.10.0.dev20251001+cu128", "2.9.1", "2.10.0.dev20251001"),
        ("ok in torch 2.9.1, fails in 2.10.0a0+git8700d68", "2.9.1", None),
        ("It fails on torch 2.6.0 and is fixed in 2.7.0.", "2.7.0", "2.6.0"),
        ("It fails on torch 2.6.0. Upgrading to 2.7.0 solved it.", "2.7.0", "2.6.0"),
        ("The tests pass with torch 2.6.0.", "2.6.0", None),
        ("It worked before torch 2.7.", None, "2.7"),
        ("Fails on torch 2.7. Downgrading to 2.6 did not help.", None, "2.6"),
        ("It fails on torch 2.6.0 and works on 2.7.0.", None, None),
        ("It works on torch 2.7.0 on the CPU.\nIt fails on 2.7.0 on a GPU.", None, None),
        ("It works on 2.7.\nPyTorch version: 2.7.1", None, None),
        ("Torch was fine until the rewrite (landed between 2.7.0 and 2.8.0).", "2.7.0", "2.8.0"),
        ("The rewrite landed between 2.7.0 and 2.8.0.", None, None),
        ("It was fixed in torch 2.7.", None, None),
        ("transformers 2.1 works but 2.2 fails", None, None),
        ("Expected 2.5 but got 2.25, which is wrong. It passes in 2.3 s.", None, None),
        ("Works on 2.6, fails on 2.7.\n\nPyTorch version: 2.7.1", "2.6", "2.7.1"),
        ("import torch\n\nIt works on 2.6.0 and fails on 2.7.0.", "2.6.0", "2.7.0"),
        ("Works on torch 2.30 and fails on torch 3.0.", "2.30", "3.0"),
        ("Works on 2.6, fails on 2.7.", None, None),
        ("import torch\n\nWhat about the margin? 2.0 works and 2.4 fails.", None, None),
        ("In PyTorch, a clip norm of 2.0 works and 2.5 fails.", None, None),
        ("Under torch, raising the scale from 2.1 to 2.2 breaks it.", None, None),
        ("torch.pow works with 2.0 and fails with 2.5", None, None),
        ("I use torch.\n\n| gamma | result |\n|-|-|\n| 2.0 | ok |\n| 2.5 | fails |", None, None),
        ("A gain of 2.1 works, but 2.4 crashes.\nPyTorch version: 2.4.0", None, "2.4.0"),
        ("Works on torch 2.05.", None, None),
        ("ValueError: In PyTorch 2.6, loading fails", None, None),
    ],
)
def test_versions(text, good, bad):
    found = read_report(text + ERROR)
    assert (found.good, found.bad) == (good, bad)
    ends = [f"--{flag} {end}" for flag, end in (("good", good), ("bad", bad)) if end]
    assert found.next.endswith(" ".join(ends)) and found.next.count(" --") == 1 + len(ends)


def test_a_silent_error_has_versions_and_no_signature():
    found = read_report(
        "# Wrong gradient, no error\nNo exception is raised, not even a RuntimeError.\n"
        "Max error: 0.5. The result is correct on torch 2.6.0 and wrong on 2.7.0.\n"
    )
    assert (found.signatures, found.good, found.bad) == ((), "2.6.0", "2.7.0")
