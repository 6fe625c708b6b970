import shutil
from dataclasses import replace

import pytest
from playwright.sync_api import expect, sync_playwright

from standins.nights import StoredNights, label, on_nightly
from standins.runs import (
    WRONG,
    cells,
    divergence,
    matrix,
    regression,
    result,
    run,
    saying,
    signature,
)
from torchbisect.model.records import MetricStep, Step
from torchbisect.reports import page as page_module
from torchbisect.reports import render

QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
ROWS = "#map tbody tr:visible"


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a page, or a run's, offline. It may load nothing else, and log no error."""
    page, file, seen = browser.new_page(offline=True), tmp_path / "report.html", []
    page.on("request", lambda request: seen.append(request.url))
    page.on("console", lambda message: seen.append(message.text))
    page.on("pageerror", lambda error: seen.append(str(error)))

    def open_page(record, **kwargs):
        file.write_text(
            record if isinstance(record, str) else render(record, "html", **kwargs), "utf-8"
        )
        page.goto(file.as_uri())
        return page

    yield open_page
    page.close()
    assert seen == [file.as_uri()]


def test_filters(visit):
    page = visit(matrix())
    expect(page.locator(ROWS)).to_have_count(18)
    filters = {"(cp=2 and ac!=none) or cp=1": 14, "ac=full,none": 12, "View Size": 1, "": 18}
    for words, rows in filters.items():
        page.fill("#words", words)
        expect(page.locator(ROWS)).to_have_count(rows)
    page.select_option("#tone", "changed")
    expect(page.locator("#shown")).to_have_text("2 of 18 cells")


def test_a_phone_shows_every_build_without_scrolling_sideways(visit):
    page = visit(matrix(findings=(regression(),)))
    page.set_viewport_size({"width": 390, "height": 800})
    for part in ("html", "#map .map"):
        assert page.locator(part).evaluate("part => part.scrollWidth - part.clientWidth") == 0


def test_a_large_map_is_shown_in_steps(visit):
    page = visit(run(map(result, cells(n=list(map(str, range(300)))))))
    expect(page.locator(ROWS)).to_have_count(200)
    page.click("#more")
    expect(page.locator(ROWS)).to_have_count(300)


def test_a_square_opens_its_traceback_and_logs(visit, tmp_path):
    (tmp_path / "rank1.log").write_bytes(b"\x1b[31mstep 3\xff </script>\n")
    measured = {"log": str(tmp_path), "metrics": {"seconds": 1.23456, "peak_rss_mib": 726.7265}}
    failed = result({"n": "2"}, failure=WRONG, outcome=measured)
    page = visit(run([result({"n": "1"}, outcome={"log": str(tmp_path / "gone")}), failed]))
    page.get_by_role("button", name="FAIL A").click()
    expect(page.locator("dialog pre").first).to_contain_text(WRONG.message)
    expect(page.locator("#facts dd")).to_contain_text([WRONG.message, "727 MiB"])
    expect(page.locator("#facts")).not_to_contain_text("1.23456")
    page.get_by_text("rank1.log").click()
    expect(page.locator("dialog pre:visible").last).to_have_text("step 3\ufffd </script>")
    page.keyboard.press("Escape")
    page.get_by_role("button", name="pass").click()
    expect(page.locator("#title")).to_have_text("pass: train on 2.9.0")
    expect(page.locator("dialog pre")).to_have_count(0)


def test_a_search_is_drawn_along_its_builds(visit):
    commits = [Step(f"c{n}", "commit") for n in range(9)]
    commits[0] = Step("c0", "commit", ("pass",) * 2, (1.0, 1.1))
    commits[7] = Step("c7", "commit", ("pass",), ("nan",))
    commits[8] = Step("c8", "commit", ("target",) * 9, (2.0,))
    trail = (*regression().trail, *commits)
    finding = regression(trail=trail, metric=MetricStep("ms", 1.0, 2.0))
    page = visit(run(command="start", findings=(finding,)))
    expect(page.locator(".boundary .label")).to_have_text(["2.9.0", "c8"])
    expect(page.locator(".inside .label")).to_have_text(["2.8.1"])
    expect(page.locator(".track").last.locator(".stop")).to_have_text(
        ["✓✓ c0", "6 not tried", "✓ c7", "✕ 9 c8"]
    )
    expect(page.locator(".plot circle")).to_have_count(3)


def test_metric_and_history_plots_in_both_themes(visit):
    earlier = [replace(matrix(), id=f"old{n}", results=matrix().results[:18]) for n in range(2)]
    page = visit(matrix(), history=earlier)
    expect(page.locator("#metrics polyline").first).to_be_visible()
    expect(page.locator("#history tr")).to_contain_text(["7 fail", "old0", "old1"])
    expect(page.locator("#history .plot circle")).to_have_count(9)
    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.emulate_media(color_scheme="dark")
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") != light


def test_text_stays_text(visit):
    words = "javascript:\"'></script></title></pre><img src=x><!--{{ 1 }}"
    page = visit(saying(words))
    page.locator("td button.fail").click()
    expect(page.locator("dialog pre")).to_have_text(words)
    expect(page.locator("caption")).to_have_text(words)
    expect(page.locator("img, a")).to_have_count(0)


def test_logs_are_capped_and_failures_get_the_room(tmp_path, monkeypatch):
    monkeypatch.setattr(page_module, "PAGE_BYTES", 1000)
    for name in ("passed", "failed"):
        (tmp_path / name).mkdir()
        lines = [f"{name} first", *(f"line {n}." for n in range(20_000)), f"{name} last"]
        (tmp_path / name / "rank0.log").write_text("\n".join(lines))
    (tmp_path / "private").write_text("not for the page")
    (tmp_path / "failed/link.log").symlink_to(tmp_path / "private")
    results = [
        result({"n": "1"}, outcome={"log": str(tmp_path / "passed")}),
        result({"n": "2"}, failure=WRONG, outcome={"log": str(tmp_path / "failed")}),
    ]
    text = render(run(results), "html")
    assert all(part in text for part in ("failed first", "failed last", "Left out to keep"))
    assert not any(part in text for part in ("passed first", "line 10000.", "not for the page"))


def test_a_divergence_has_both_curves_and_a_map_coloured_by_the_noise(visit):
    page = visit(divergence())
    expect(page.locator("h1")).to_contain_text("tp=2 first differs from tp=1 at step 2")
    expect(page.locator(".tensors .plot .key li")).to_have_text(["tp=1", "tp=2"])
    expect(page.locator(".heat tr.first th")).to_have_text("layers.2")
    cells = page.locator(".heat tbody td")
    expect(cells).to_have_text(["0", "0.4", "0.3", "970,000", "–", "50"])
    colours = cells.evaluate_all("cells => cells.map(c => getComputedStyle(c).backgroundColor)")
    assert colours[1] == colours[2] and len({colours[n] for n in (0, 1, 3, 5)}) == 4
    expect(page.locator(".entry dd").first).to_contain_text("<b>/ width</b>")


def test_the_history_of_some_nights(visit, laptop):
    nights, words = StoredNights(laptop), "</title></svg><img src=x>{{1}}"
    for night in range(20):
        measured = {"metrics": {words: 100.0 + night % 2 + 40 * (night >= 8)}}
        results = [on_nightly(night, cell={"cp": "20"}, outcome=measured)]
        results.append(on_nightly(night, "F."[night % 3 > 0], {"cp": words}, repro="unit"))
        if night != 5:
            failure = signature("E", words) if night >= 15 else None
            results.append(on_nightly(night, cell={"cp": "2"}, failure=failure))
        found = regression(cell={"cp": "2"}, signature=failure, before=label(14), after=label(15))
        nights.add(*results, findings=(found,) if night == 15 else ())
    page = visit(nights.show("--format", "html"))
    expect(page.locator("h1")).to_have_text("1 of 3 cells is red since 2025-07-16 (1 flaky).")
    strip = page.locator("li.strip").first
    expect(strip).to_contain_text("FAIL since 2025-07-16")
    expect(strip.locator("rect")).to_have_class(["pass", "pass", "fail"])
    whole, red = (strip.locator(part).bounding_box() for part in ("svg", "rect.fail"))
    assert red["width"] / whole["width"] == pytest.approx(5 / 20, abs=0.01)
    told = [words, f"torch {label(14)}+cu128 ->", "regression between", "bisect show n15"]
    expect(page.locator("#red dd")).to_contain_text(told)
    expect(page.locator(".plot .step")).to_be_visible()
    expect(page.locator(".plot .step")).to_contain_text("2025-07-09: 100.5 -> 140.5")
    expect(page.locator("img, a")).to_have_count(0)
    for typed, rows in {"cp=2": 1, "Flaky unit": 1, "train": 2, "nothing": 0, "": 3}.items():
        page.fill("#words", typed)
        expect(page.locator("li.strip:visible")).to_have_count(rows)
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.locator("html").evaluate("page => page.scrollWidth - page.clientWidth") == 0
