"""Puts a run's report in a pull request, and in the job's step summary."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from torchbisect.model.errors import UsageError
from torchbisect.model.records import Run
from torchbisect.reports.github import address
from torchbisect.reports.github.api import Api, GitHubError
from torchbisect.reports.github.thread import Thread
from torchbisect.reports.markdown import render_markdown
from torchbisect.reports.text import one_line
from torchbisect_workers.types import digest_of

COMMENT_BYTES = 65_000  # GitHub's limit is 65,536
SUMMARY_BYTES = 1024 * 1024


@dataclass(frozen=True)
class Posted:
    body: str
    action: Literal["created", "updated", "unchanged", "dry_run", "failed"]
    url: str | None = None
    problem: str | None = None


def comment(
    run: Run,
    *,
    pr: int,
    repository: str | None,
    against: Run | None,
    dry_run: bool,
    variables: Mapping[str, str],
    say: Callable[[str], None],
) -> Posted:
    """Keep one comment per pull request and config. Only bad arguments raise."""
    if pr < 1:
        raise UsageError(f"--pr {pr}: give the pull request's number, which is 1 or more")
    marker = f"<!-- torchbisect {digest_of(run.config)[:16]} -->"
    body = f"{marker}\n{render_markdown(run, against, COMMENT_BYTES - len(marker) - 1)}"
    if dry_run:
        if repository is not None:
            address.repository(repository, variables)
        return Posted(body, "dry_run")
    repository, url = address.repository(repository, variables), address.api_url(variables)
    if summary := variables.get("GITHUB_STEP_SUMMARY"):
        _write_summary(Path(summary), run, against, say)
    token = (variables.get("GITHUB_TOKEN") or variables.get("GH_TOKEN") or "").strip()
    try:
        with Api(url, token, say) as api:
            login = variables.get("TORCHBISECT_GITHUB_LOGIN")
            action, page = Thread(api, repository, pr, marker, login).put(body)
    except GitHubError as error:
        problem = f"could not comment on {repository} pull request {pr}: {error}"
        return Posted(body, "failed", problem=one_line(problem))
    return Posted(body, action, page and one_line(page))


def _write_summary(path: Path, run: Run, against: Run | None, say: Callable[[str], None]) -> None:
    try:
        with path.open("ab") as file:
            # The limit is on the whole file, and GitHub shows none of one that is too long.
            gap = b"\n\n" if file.tell() else b""
            text = render_markdown(run, against, SUMMARY_BYTES - file.tell() - len(gap))
            if text:
                file.write(gap + text.encode())
            else:
                say("the step summary is full, so the report is not in it")
    except OSError as error:
        say(f"could not write the step summary {path}: {error.strerror}")
