"""How git reaches a repository: never a prompt, and no password in a command line or a config."""

import base64
import os
from dataclasses import dataclass, field
from urllib.parse import unquote, urlsplit

from torchbisect_workers.redact import without_credentials

_STALLED_SECONDS = 60


@dataclass(frozen=True)
class Remote:
    given: str = field(repr=False)  # a path or a URL, perhaps with credentials

    @property
    def url(self) -> str:
        """Safe to store and to show. The `git@` of an ssh URL is no secret, and is needed."""
        if not self.given.startswith("ssh://"):
            return without_credentials(self.given)
        user = urlsplit(self.given).username
        return without_credentials(self.given).replace("://", f"://{user}@" if user else "://", 1)

    @property
    def is_local(self) -> bool:
        return self.given.startswith(("/", "file://"))

    def variables(self, **config: str) -> dict[str, str]:
        """What to add to git's environment, after any settings that the user has put there."""
        config = {"http.lowSpeedLimit": "1", "http.lowSpeedTime": str(_STALLED_SECONDS), **config}
        parts = urlsplit(self.given) if self.given.startswith(("http://", "https://")) else None
        if parts and parts.username:
            pair = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
            header = f"Authorization: Basic {base64.b64encode(pair.encode()).decode()}"
            config[f"http.{self.url}.extraHeader"] = header
        variables = {
            "GIT_TERMINAL_PROMPT": "0",
            "GIT_ASKPASS": "",
            "SSH_ASKPASS_REQUIRE": "never",
            "GCM_INTERACTIVE": "never",
        }
        first = int(os.environ.get("GIT_CONFIG_COUNT") or 0)
        for number, (key, value) in enumerate(config.items(), first):
            variables |= {f"GIT_CONFIG_KEY_{number}": key, f"GIT_CONFIG_VALUE_{number}": value}
        return variables | {"GIT_CONFIG_COUNT": str(first + len(config))}
