"""Takes secrets, people's and machines' names, and local paths out of a text. No I/O."""

import re
from bisect import bisect
from collections.abc import Iterable
from pathlib import Path

from torchbisect_workers.redact import find, masked, redact

# They name nobody, and are words of code too.
_ANYONE = ("root", "user", "admin", "ubuntu", "runner", "localhost", "home", "test", "work", "main")
_PATHS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (
            r"""(?:(?<=File ")[^"\n]*|(?<![^\s'"=:(\[,])/[^\s'"]{,1000})"""
            r"""/(?=(?:site|dist)-packages/|lib/python\d)""",
            ".../",
        ),
        (r'(?<=File ")/[^"\n]*/', ""),
        (r"/Users/[\w.-]+(?: [A-Z]\w+)*|(?:/[\w.-]{1,80}){,12}/home/[\w.-]+", "/home/someone"),
        (
            r"(?:(?<=file://)|(?<![\w.)\]}/$*-]))"
            r"/(?!(?:usr|bin|lib|lib64|etc|dev|proc|sys|pytorch)/|tmp/[\w.-]+(?![\w./-]))"
            r"(?=[A-Za-z]\w)(?:[\w.@+-]+/)+(?!someone\b)",
            "/path/to/",
        ),
    )
]
_MAIL = re.compile(
    r"\b[\w.+-]{1,64}@[\w-]+(?:\.[\w-]+)*\.(?:com|org|net|edu|gov|io|ai|dev|[a-z]{2})\b"
)
_TEXTS = re.compile(
    r"(?s)(#[^\n]*|\"{3}.*?\"{3}|'{3}.*?'{3})|\"(?:\\.|[^\"\\\n])*\"?|'(?:\\.|[^'\\\n])*'?"
)


class Scrubber:
    def __init__(
        self, folders: Iterable[Path], names: Iterable[str], secrets: Iterable[str]
    ) -> None:
        """Paths in `folders` become relative."""
        self._folders = sorted({str(f) for f in folders if len(f.parts) > 1}, key=len, reverse=True)
        self._secrets = list(secrets)
        own = [re.escape(name) for name in names if len(name) > 2 and name.lower() not in _ANYONE]
        # `x.max()`, `max=9` and `import ray` are no people.
        self._names = own and re.compile(
            rf"(?<![\w.=])(?<!import )(?<!from )(?:{'|'.join(own)})(?![\w(=]|\.\w)", re.IGNORECASE
        )

    def __call__(self, text: str) -> str:
        return self._nameless(self._placeless(redact(text, self._secrets)))

    def python(self, source: str) -> str:
        """Only its strings and comments change, so that it still runs."""

        def clean(found: re.Match[str]) -> str:
            text = self._placeless(found[0])
            return self._nameless(text) if found[1] or "/" in text else text

        # Starts and ends alternate, so an odd place among them is inside a string or a comment.
        edges = [edge for found in _TEXTS.finditer(source) for edge in found.span()]
        secrets = (s for s in find(source, self._secrets) if bisect(edges, s.start) % 2)
        return _TEXTS.sub(clean, masked(source, secrets))

    def _placeless(self, text: str) -> str:
        for folder in self._folders:
            inside = rf"(?<![\w.]){re.escape(folder)}(/|(?![\w.-]))"
            text = re.sub(inside, lambda found: "" if found[1] else ".", text)
        for pattern, replacement in _PATHS:
            text = pattern.sub(replacement, text)
        return _MAIL.sub(lambda found: found[0] if "@self." in found[0] else "<mail>", text)

    def _nameless(self, text: str) -> str:
        return self._names.sub("someone", text) if self._names else text
