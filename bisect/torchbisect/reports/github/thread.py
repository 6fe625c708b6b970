"""The one comment that is ours among a pull request's."""

from contextlib import suppress
from typing import Any, Literal

from torchbisect.reports.github.api import Api, GitHubError, UnsureError

ACTIONS_BOT = "github-actions[bot]"
Comment = dict[str, Any]
Action = Literal["created", "updated", "unchanged"]


class Thread:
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
