from hypothesis import example, given, settings
from hypothesis import strategies as st
from junitparser import JUnitXml

from standins.runs import matrix, regression, result, run, saying
from torchbisect.reports import render


def parsed(record):
    return JUnitXml.fromstring(render(record, "junit").encode())


def totals(xml):
    return xml.tests, xml.failures, xml.errors, xml.skipped


def test_a_case_for_each_result():
    xml = parsed(matrix())
    assert totals(xml) == (54, 7, 0, 3)
    cases = {case.name: case for suite in xml for case in suite}
    assert len(cases) == 54
    (failure,) = cases["cp=2 compile=none ac=selective dispatch=mode [2.9.0]"].result
    assert failure.message == "RuntimeError: view size is not compatible with input"
    assert "Traceback" in failure.text
    (known,) = cases["cp=2 compile=none ac=full dispatch=mode [2.9.0]"].result
    assert known.message == "known failure: by design"


def test_a_search_fails_only_for_bad_news():
    kinds = ("regression", "fix", "always_failing", "no_failure", "inconclusive")
    findings = tuple(regression(kind=kind) for kind in kinds)
    assert totals(parsed(run(command="start", findings=findings))) == (5, 2, 1, 0)


def test_a_run_that_is_unfinished_or_tested_nothing_is_not_green():
    assert totals(parsed(run([result({})]))) == (1, 0, 0, 0)
    assert totals(parsed(run([result({})], state="interrupted"))) == (2, 0, 1, 0)
    assert totals(parsed(run([result({}, outcome={"status": "skip"})]))) == (2, 0, 1, 1)


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.binary().map(lambda data: data.decode(errors="surrogateescape")))
@example('\x00\x08\x1b\ufffe\uffff]]></failure>&x;"\n::error::##[a]')
def test_any_bytes_give_valid_xml(text):
    assert totals(parsed(saying(text))) == (4, 2, 1, 0)
    assert "##[" not in render(saying(text), "junit")
