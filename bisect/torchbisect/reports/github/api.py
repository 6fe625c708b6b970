"""Requests to GitHub's REST API: paging, rate limits, retries, and where the token may go."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from time import sleep, time
from typing import Any
from urllib.parse import urljoin, urlsplit

import requests

from torchbisect.plumbing.retries import RetryPolicy, TransientError, retry
from torchbisect_workers.redact import redact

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
