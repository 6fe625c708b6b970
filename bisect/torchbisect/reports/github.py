"""Puts a run's report in a pull request's one comment, and in the job's step summary."""

import math
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from time import sleep, time
from typing import Any, Literal
from urllib.parse import urljoin, urlsplit

import requests

from torchbisect.model.errors import UsageError
from torchbisect.model.records import Run
from torchbisect.model.text import one_line
from torchbisect.plumbing.retries import RetryPolicy, TransientError, retry
from torchbisect.reports.markdown import render_markdown
from torchbisect_workers import git
from torchbisect_workers.redact import redact, without_credentials
from torchbisect_workers.types import digest_of

COMMENT_BYTES = 65_000  # GitHub's limit is 65,536
SUMMARY_BYTES = 1024 * 1024

PUBLIC_API = "https://api.github.com"
_NAME = r"[A-Za-z0-9][\w-]*/(?!\.+$)[\w.-]+?"
_REMOTE = re.compile(
    rf"(?:[a-z+]+://)?(?:[^/]+@)?(?P<host>[\w.-]+)(?::\d+/|[:/])(?P<name>{_NAME})(?:\.git)?/?",
    re.ASCII,
)

ACTIONS_BOT = "github-actions[bot]"
Comment = dict[str, Any]
Action = Literal["created", "updated", "unchanged"]

MOST_WAIT = 180.0  # seconds, over one command
POLICY = RetryPolicy(pauses=(1, 2, 3), silence=30, total=math.inf)  # MOST_WAIT is the limit
TIMEOUT = 10, POLICY.silence
MOST_REDIRECTS = 3
READ_ONLY = "Resource not accessible by"
_ADVICE = {
    401: "check GITHUB_TOKEN",
    403: "the token needs `pull-requests: write`, which a fork's pull request never has",
    404: "check --pr and --github-repo, and that the token can see the repository",
}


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
            repository_name(repository, variables)
        return Posted(body, "dry_run")
    repository, url = repository_name(repository, variables), api_url(variables)
    if summary := variables.get("GITHUB_STEP_SUMMARY"):
        _write_summary(Path(summary), run, against, say)
    token = (variables.get("GITHUB_TOKEN") or variables.get("GH_TOKEN") or "").strip()
    try:
        with Api(url, token, say) as api:
            login = variables.get("TORCHBISECT_GITHUB_LOGIN")
            action, page = _Thread(api, repository, pr, marker, login).put(body)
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


def repository_name(given: str | None, variables: Mapping[str, str]) -> str:
    """OWNER/NAME, from the flag, else from Actions' variable, else from the checkout here."""
    if given is not None:
        return _named(given, "--github-repo", variables)
    if name := variables.get("GITHUB_REPOSITORY"):
        return _named(name, "GITHUB_REPOSITORY", variables)
    # In a fork's checkout, pull requests belong to `upstream`.
    for remote in ("upstream", "origin"):
        if name := _on_this_github(_remote_url(remote), variables):
            return name
    raise UsageError(
        "cannot tell which repository to comment in: no git remote here is on "
        f"{urlsplit(api_url(variables)).hostname}'s site. Give --github-repo OWNER/NAME"
    )


def api_url(variables: Mapping[str, str]) -> str:
    url = without_credentials(variables.get("GITHUB_API_URL") or PUBLIC_API).strip().rstrip("/")
    try:
        parts = urlsplit(url)
        local = parts.scheme == "http" and parts.hostname in ("127.0.0.1", "::1", "localhost")
        if parts.hostname and parts.port != 0 and (parts.scheme == "https" or local):
            return url
    except ValueError:
        pass
    raise UsageError(
        f"GITHUB_API_URL is {url!r}, but a token is only sent to an https address, "
        f"such as {PUBLIC_API}"
    )


def _named(text: str, source: str, variables: Mapping[str, str]) -> str:
    if re.fullmatch(_NAME, text, re.ASCII):
        return text
    if name := _on_this_github(text, variables):
        return name
    raise UsageError(
        f"{source} is {without_credentials(text)!r}, but must be OWNER/NAME, "
        "such as pytorch/torchtitan"
    )


def _on_this_github(url: str, variables: Mapping[str, str]) -> str | None:
    """The OWNER/NAME in a clone address, or None if it is on another site.

    Another site's name must not be looked up on this one.
    """
    found = _REMOTE.fullmatch(url)
    site = (urlsplit(api_url(variables)).hostname or "").removeprefix("api.")
    return found["name"] if found and found["host"].lower() in (site, f"ssh.{site}") else None


def _remote_url(remote: str) -> str:
    question = ("remote", "get-url", remote)
    # A hook's repository, which may be bare, is the one that is meant here.
    if os.environ.get("GIT_DIR") or (os.path.isfile("HEAD") and os.path.isdir("objects")):
        return git.GitDir(Path(os.environ.get("GIT_DIR") or ".")).maybe(*question) or ""
    return git.ask(Path.cwd(), *question) or ""


class GitHubError(Exception):
    def __init__(self, text: str, status: int | None = None) -> None:
        super().__init__(text)
        self.status = status


class UnsureError(GitHubError):
    """A request failed in a way that does not tell whether it took effect."""

    def __init__(self, text: str, *, over: bool) -> None:
        super().__init__(text)
        self.over = over  # False: GitHub may still be working on it


def rate_limit_wait(status: int, headers: Mapping[str, str], text: str, now: float) -> float | None:
    """How many seconds an answer says to wait, or None if it is no rate limit."""
    if status not in (403, 429) or READ_ONLY in text:
        return None
    if (after := headers.get("retry-after", "")).isdecimal():
        return float(after)
    spent = headers.get("x-ratelimit-remaining") == "0"
    if spent and (reset := headers.get("x-ratelimit-reset", "")).isdecimal():
        return max(float(reset) - now, 0) + 1
    limited = status == 429 or spent or after or "rate limit" in text.lower()
    return 60.0 if limited else None


class Api:
    """GitHub's REST API: paging, rate limits, retries, and where the token may go."""

    def __init__(self, url: str, token: str, say: Callable[[str], None]) -> None:
        if not token:
            raise GitHubError("there is no token; set GITHUB_TOKEN")
        if not re.fullmatch(r"[!-~]+", token):
            raise GitHubError("the token has spaces or other odd characters; check GITHUB_TOKEN")
        self.url, self.say, self._token = url, say, token
        self._waited = 0.0
        self._session = requests.Session()
        self._session.auth = self._sign  # a plain header would lose to ~/.netrc
        self._session.headers.update(
            {
                "Accept": "application/vnd.github+json",
                "User-Agent": "torchbisect",
                "X-GitHub-Api-Version": "2022-11-28",
            }
        )

    def __enter__(self) -> "Api":
        return self

    def __exit__(self, *_: object) -> None:
        self._session.close()

    def call(self, method: str, path: str, document: object = None) -> dict[str, Any]:
        response = self._request(method, self.url + path, document)
        answer = _json(response)
        if isinstance(answer, dict) or response.status_code == 204:
            return answer or {}
        raise self._not_github()

    def items(self, path: str) -> Iterator[dict[str, Any]]:
        url: str | None = f"{self.url}{path}?per_page=100"
        seen = set()
        while url and url not in seen:
            seen.add(url)
            response = self._request("GET", url, None)
            if not isinstance(page := _json(response), list):
                raise self._not_github()
            yield from (item for item in page if isinstance(item, dict))
            following = response.links.get("next", {}).get("url")
            url = following and urljoin(url, following)

    def wait(self, seconds: float, why: str) -> None:
        if self._waited + seconds > MOST_WAIT:
            raise GitHubError(f"{why}; try again in {seconds:.0f} s")
        self._waited += seconds
        self.say(f"{why}; waiting {seconds:.0f} s")
        sleep(seconds)

    def _request(self, method: str, url: str, document: object) -> requests.Response:
        try:
            return retry(lambda: self._once(method, url, document), POLICY, self.wait)
        except TransientError as error:
            raise error.__cause__ or error from None

    def _once(self, method: str, url: str, document: object) -> requests.Response:
        """The successful response to one try of a request.

        If it raises TransientError, that error's cause is what to report when no try is left.
        """
        try:
            response = self._followed(method, url, document)
        except UnsureError as error:
            if method == "POST":  # only a POST does harm when it is repeated
                raise
            raise TransientError(str(error)) from error
        status = response.status_code
        if status < 300:
            return response
        text = self._said(response)
        wait = rate_limit_wait(status, response.headers, text, time())
        if wait is None:
            raise GitHubError(f"{text}; {_ADVICE[status]}" if status in _ADVICE else text, status)
        limited = TransientError("GitHub's rate limit was reached", wait, back_off=False)
        raise limited from GitHubError(text)

    def _followed(self, method: str, url: str, document: object) -> requests.Response:
        """The answer behind any redirects, which a repository that was renamed gives."""
        for _ in range(1 + MOST_REDIRECTS):
            response = self._send(method, url, document)
            if not response.is_redirect:
                return response
            url = urljoin(url, response.headers["location"])
        raise GitHubError(self._said(response))

    def _send(self, method: str, url: str, document: object) -> requests.Response:
        if urlsplit(url.lower())[:2] != urlsplit(self.url.lower())[:2]:
            raise GitHubError(f"{self.url} pointed to another host, which is not given the token")
        try:
            response = self._session.request(
                method, url, json=document, timeout=TIMEOUT, allow_redirects=False
            )
        except requests.exceptions.SSLError as error:
            raise GitHubError(f"no secure connection to {self.url}: {error}") from None
        except requests.RequestException as error:
            over = not isinstance(error, requests.ReadTimeout)
            text = f"no answer from {self.url} ({type(error).__name__})"
            raise UnsureError(text, over=over) from None
        if response.status_code >= 500:
            raise UnsureError(self._said(response), over=response.status_code != 504)
        return response

    def _sign(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        request.headers["Authorization"] = f"Bearer {self._token}"
        return request

    def _said(self, response: requests.Response) -> str:
        answer = _json(response)
        message = answer.get("message") if isinstance(answer, dict) else None
        text = redact(str(message or response.reason), [self._token])
        return f"GitHub answered {response.status_code} {text[:300]}"

    def _not_github(self) -> GitHubError:
        return GitHubError(f"{self.url} does not answer as GitHub's API does; check GITHUB_API_URL")


def _json(response: requests.Response) -> Any:
    try:
        return response.json()
    except ValueError:
        return None


class _Thread:
    """The one comment that is ours among a pull request's."""

    def __init__(self, api: Api, repository: str, pr: int, marker: str, login: str | None) -> None:
        self._api, self._marker = api, marker
        self._issues = f"/repos/{repository}/issues"
        self._comments = f"{self._issues}/{pr}/comments"
        self._login = login or self._ask_login()

    def put(self, body: str) -> tuple[Action, str | None]:
        """Make our comment say `body`. Returns what that took, and the comment's page."""
        ours = self._sole()
        if ours is None:
            return "created", self._create(body).get("html_url")
        if ours["body"].replace("\r\n", "\n").strip() == body.strip():
            return "unchanged", ours.get("html_url")
        try:
            return "updated", self._edit(ours, body).get("html_url")
        except GitHubError as error:
            if error.status != 404:  # deleted since it was listed
                raise
        return "created", self._create(body).get("html_url")

    def _ask_login(self) -> str:
        try:
            return str(self._api.call("GET", "/user").get("login"))
        except GitHubError as error:
            if error.status in (403, 404):  # an installation's token is no user's
                return ACTIONS_BOT
            raise

    def _sole(self) -> Comment | None:
        """Our oldest comment. Any later one is from a job that raced with this, and is removed."""
        # Anyone can paste the marker, and a report can quote one, so its author and place count.
        ours = [
            comment
            for comment in self._api.items(self._comments)
            if _author(comment).lower() == self._login.lower()
            and (comment.get("body") or "").startswith(self._marker)
        ]
        for extra in ours[1:]:
            with suppress(GitHubError):
                self._api.call("DELETE", f"{self._issues}/comments/{extra['id']}")
        return ours[0] if ours else None

    def _edit(self, comment: Comment, body: str) -> Comment:
        return self._api.call("PATCH", f"{self._issues}/comments/{comment['id']}", {"body": body})

    def _create(self, body: str) -> Comment:
        try:
            return self._post(body)
        except UnsureError as error:
            self._api.wait(1, str(error))
            if landed := self._sole():
                return landed
            if not error.over:
                raise
        try:
            created = self._post(body)
        except UnsureError:
            if landed := self._sole():
                return landed
            raise
        with suppress(GitHubError):
            return self._sole() or created  # the first one may have landed late
        return created

    def _post(self, body: str) -> Comment:
        created = self._api.call("POST", self._comments, {"body": body})
        author = _author(created)
        if author and author.lower() != self._login.lower():
            self._api.say(
                f"the token writes as {author}: set TORCHBISECT_GITHUB_LOGIN to that, "
                "or every call will add a comment"
            )
        return created


def _author(comment: Comment) -> str:
    return str((comment.get("user") or {}).get("login", ""))  # a deleted account has none
