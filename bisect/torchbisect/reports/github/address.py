"""Which repository a comment goes to, and through which API."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import urlsplit

from torchbisect.model.errors import UsageError
from torchbisect_workers import git
from torchbisect_workers.redact import without_credentials

PUBLIC_API = "https://api.github.com"
_NAME = r"[A-Za-z0-9][\w-]*/(?!\.+$)[\w.-]+?"
_REMOTE = re.compile(
    rf"(?:[a-z+]+://)?(?:[^/]+@)?(?P<host>[\w.-]+)(?::\d+/|[:/])(?P<name>{_NAME})(?:\.git)?/?",
    re.ASCII,
)


def repository(given: str | None, variables: Mapping[str, str]) -> str:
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
