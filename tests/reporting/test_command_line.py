import shlex

from junitparser import JUnitXml

from standins.github import FORK_TOKEN, GitHub

REPRO = """
    import os
    import torch

    print("a line for the log")
    if torch.__version__.startswith("2.9") and os.environ["BISECT_MODE"] == "fast":
        raise RuntimeError("@ada | <b>broken</b>\\n::error::from the repro")
"""


def test_one_run_in_every_format_and_as_a_comment(site):
    site.release("2.8.0")
    site.release("2.9.0")
    site.write("bugs/train.py", REPRO)
    arguments = "run", "bugs/train.py", "--set", "mode=slow,fast", "--torch"
    base = site.json(*arguments, "2.8.0", code=0)["id"]
    table = site.bisect(*arguments, "2.9.0", code=1).stdout
    assert table.startswith("1 of 2 cells failed on 2.9.0")

    junit = JUnitXml.fromstring(site.here("show", "--format", "junit").encode())
    assert (junit.tests, junit.failures) == (2, 1)
    page = site.here("show", "--format", "html")
    assert "a line for the log" in page
    assert base in page

    with GitHub() as github:
        site.here("comment", "--pr", "7", "--against", base, env=github.variables)
        (body,) = github.bodies(7)
        assert "New failure (A) since `2.8.0`" in body
        fork = github.variables | {"GITHUB_TOKEN": FORK_TOKEN}
        refused = site.bisect("comment", "--pr", "8", env=fork)
    assert "1 of 2 cells failed" in refused.stdout
    assert "\n::error" not in refused.stdout
    assert "fork" in refused.stderr

    repeat = next(line for line in body.splitlines() if line.startswith("bisect run"))
    (again,) = site.json(*shlex.split(repeat)[1:], code=1)["results"]
    assert (again["cell"], again["torch"]) == ({"mode": "fast"}, "2.9.0")
