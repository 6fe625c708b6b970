"""GitHub's issue comments API on loopback, with its documented limits.

with GitHub() as github:
    run_something(env=github.variables)
    assert len(github.bodies(7)) == 1
"""

import itertools
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

BOT = "github-actions[bot]"
BODY_LIMIT = 65_536
ACTIONS_TOKEN = "ghs_" + "a" * 36
FORK_TOKEN = "ghs_" + "f" * 36  # read-only
APP_TOKEN = "ghs_" + "p" * 36
PERSONAL_TOKEN = "ghp_" + "o" * 36
LOGINS = {ACTIONS_TOKEN: BOT, FORK_TOKEN: BOT, APP_TOKEN: "ci-app[bot]", PERSONAL_TOKEN: "ada"}
_FORBIDDEN = 403, {"message": "Resource not accessible by integration"}, {}
_NOT_FOUND = 404, {"message": "Not Found"}, {}


@dataclass
class Fault:
    """Replaces the answer to the next request with this method. No status drops the line."""

    method: str
    status: int | None
    message: str = ""
    headers: dict = field(default_factory=dict)
    applied: bool = False  # the request took effect first


class GitHub:
    def __init__(self, repository="octo/train", pulls=range(1, 1000)):
        self.repository, self.pulls = repository, pulls
        self.comments = []
        self.requests = []  # (method, path, token)
        self.faults = []
        self.link_origin = None  # where the Link header points, if not here
        self._ids = itertools.count(1001)
        self._lock = threading.Lock()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.github = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    @property
    def variables(self):
        """What a job in Actions has."""
        return {
            "GITHUB_API_URL": self.url,
            "GITHUB_REPOSITORY": self.repository,
            "GITHUB_TOKEN": ACTIONS_TOKEN,
        }

    def bodies(self, pr):
        return [comment["body"] for comment in self.comments if comment["pr"] == pr]

    def count(self, method):
        return sum(request[0] == method for request in self.requests)

    def add(self, pr, login, body):
        number = next(self._ids)
        comment = {
            "id": number,
            "pr": pr,
            "body": body,
            "user": login and {"login": login, "type": "Bot" if "[bot]" in login else "User"},
            "html_url": f"{self.url}/{self.repository}/pull/{pr}#issuecomment-{number}",
        }
        self.comments.append(comment)
        return comment

    def answer(self, method, target, headers, content):
        token = headers.get("Authorization", "").rpartition(" ")[2]
        with self._lock:
            self.requests.append((method, target, token))
            fault = next((fault for fault in self.faults if fault.method == method), None)
            if fault is None or fault.applied:
                answer = self._route(method, urlsplit(target), token, content)
            if fault is None:
                return answer
            self.faults.remove(fault)
            return fault.status, {"message": fault.message}, fault.headers

    def _route(self, method, target, token, content):
        if token not in LOGINS:
            return 401, {"message": "Bad credentials"}, {}
        if target.path == "/user":
            return _FORBIDDEN if token.startswith("ghs_") else (200, {"login": LOGINS[token]}, {})
        if method != "GET" and token == FORK_TOKEN:
            return _FORBIDDEN
        body = json.loads(content or "{}").get("body", "")
        if method in ("POST", "PATCH") and not 0 < len(body.encode()) <= BODY_LIMIT:
            return 422, {"message": "Validation Failed", "errors": [{"field": "body"}]}, {}
        prefix = f"/repos/{re.escape(self.repository)}/issues"
        if found := re.fullmatch(prefix + r"/comments/(\d+)", target.path):
            return self._change(method, int(found[1]), body)
        found = re.fullmatch(prefix + r"/(\d+)/comments", target.path)
        if not found or int(found[1]) not in self.pulls:
            return _NOT_FOUND
        if method == "POST":
            return 201, self.add(int(found[1]), LOGINS[token], body), {}
        return self._page(int(found[1]), target)

    def _change(self, method, number, body):
        # As on GitHub, a token that may write can edit anyone's comment.
        comment = next((comment for comment in self.comments if comment["id"] == number), None)
        if comment is None:
            return _NOT_FOUND
        if method == "DELETE":
            self.comments.remove(comment)
            return 204, None, {}
        if method == "PATCH":
            comment["body"] = body
        return 200, comment, {}

    def _page(self, pr, target):
        query = {name: int(values[0]) for name, values in parse_qs(target.query).items()}
        size, page = min(query.get("per_page", 30), 100), query.get("page", 1)
        comments = [comment for comment in self.comments if comment["pr"] == pr]
        following = f"{self.link_origin or self.url}{target.path}?per_page={size}&page={page + 1}"
        headers = {"Link": f'<{following}>; rel="next"'} if page * size < len(comments) else {}
        return 200, comments[(page - 1) * size : page * size], headers


class _Handler(BaseHTTPRequestHandler):
    def _serve(self):
        content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, document, headers = self.server.github.answer(
            self.command, self.path, self.headers, content
        )
        if status is None:
            return
        data = b"" if document is None else json.dumps(document).encode()
        self.send_response(status)
        for name, value in {"Content-Type": "application/json", **headers}.items():
            self.send_header(name, value)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST = do_PATCH = do_DELETE = _serve

    def log_message(self, *_):
        pass
