from datetime import date

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from packaging.version import Version

from torchbisect.builds.specs import Local, Newest, Nightly, Release, Revision, parse, parse_list
from torchbisect.model.errors import UsageError

JULY = date(2025, 7, 1)


@pytest.mark.parametrize(
    ("text", "meaning"),
    [
        ("2.8.0", Release(Version("2.8.0"))),
        (" v2.8 ", Release(Version("2.8.0"))),
        ("2.10", Release(Version("2.10.0"))),
        ("2.8.0+cu128", Release(Version("2.8.0"), "cu128")),
        ("2.9.0.dev20250701", Nightly(JULY, Version("2.9.0"))),
        ("2.9.0.dev20250701+rocm6.4", Nightly(JULY, Version("2.9.0"), "rocm6.4")),
        ("2025-07-01", Nightly(JULY)),
        ("2025/7/1", Nightly(JULY)),
        ("20250701", Nightly(JULY)),
        ("latest", Newest(nightly=False)),
        ("nightly~3", Newest(nightly=True, back=3)),
        ("8700D68", Revision("8700d68")),
        ("1234567", Revision("1234567")),
        ("main~3", Revision("main~3")),
        ("release/2.8", Revision("release/2.8")),
        ("viable/strict", Revision("viable/strict")),
        ("v2.9.0-rc1", Revision("v2.9.0-rc1")),
        ("2.10.0a0+git8700d68", Revision("8700d68", "2.10.0a0+git8700d68")),
        ("2.10.0a0+b558c986e8.nv25.11", Revision("b558c986e8", "2.10.0a0+b558c986e8.nv25.11")),
        ("dist/torch.whl", Local("dist/torch.whl")),
        ("../my env/bin/python", Local("../my env/bin/python")),
        (".venv/bin/python3.12", Local(".venv/bin/python3.12")),
    ],
)
def test_spellings(text, meaning):
    assert parse(text) == meaning


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        *(
            (text, "neither a build nor a git ref")
            for text in ("--upload-pack=x", "-n", "a b", "a;b", "$(id)", "a@{1}", "a.lock", "a//b")
        ),
        ("", "not a build"),
        ("a\0b", "not a build"),
        ("2.7..2.9", "one build is needed"),
        ("2025-13-01", "not a date"),
        ("2.9.0.dev7", "not a nightly"),
        ("nigthly", "Did you mean nightly"),
        ("nightly~x", "nightly~3"),
        ("2.8.x", "not a torch version"),
        ("torch==2.8", "not a torch version"),
    ],
)
def test_refusals(text, advice):
    with pytest.raises(UsageError, match=advice):
        parse(text)


def test_a_relative_path_is_no_range():
    path, span = parse_list(["../env/bin/python, ..2.9,"])
    assert path == Local("../env/bin/python")
    assert (span.first, span.last) == (None, Release(Version("2.9")))


@pytest.mark.parametrize("text", ["2.7...2.9", "2.7..2.8..2.9", "abc1234..main"])
def test_bad_ranges(text):
    with pytest.raises(UsageError, match="range"):
        parse_list([text])


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.text("20.8-+~^/,;$ av\n٣", max_size=12) | st.text(max_size=8))
def test_any_text_is_understood_or_refused_and_no_ref_is_syntax(text):
    try:
        items = parse_list([text])
    except UsageError:
        return
    for ref in (item.ref for item in items if isinstance(item, Revision)):
        assert ref[0].isalnum() or ref[0] == "_"
        assert not set(ref) & set(" ;$\n:")
        assert ".." not in ref
