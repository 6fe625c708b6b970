"""Takes secrets, people's and machines' names, and local paths out of a text. No I/O."""

import re
from bisect import bisect
from collections.abc import Iterable
from pathlib import Path

from torchbisect.reports import script_secrets
from torchbisect_workers.redact import Span, find, is_setting, masked, redact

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

    def learn(self, source: str) -> None:
        """Hide a script's secrets in other texts too, since a traceback quotes its lines."""
        for statement in script_secrets.statements(source) or ():
            texts = (source[s.start : s.end] for s in script_secrets.suspects(source, statement))
            self._secrets += [text for text in texts if not is_setting(text)]

    def python(self, source: str) -> str:
        """Only its strings and comments change, so that it still runs."""
        statements = script_secrets.statements(source)
        if statements is None:
            return self(source)
        secrets = find(source, self._secrets)
        secrets += [span for each in statements for span in script_secrets.suspects(source, each)]
        tokens = (token for statement in statements for token in statement)
        parts = [part for token in tokens for part in script_secrets.contents(token)]
        starts, ends = [part.start for part in parts], [part.end for part in parts]
        inside = (
            script_secrets.clipped(source, secret, part)
            for secret in secrets
            for part in parts[bisect(ends, secret.start) : bisect(starts, secret.end - 1)]
        )
        return self._anonymous(masked(source, inside))

    def _anonymous(self, source: str) -> str:
        def clean(span: Span) -> str:
            text = self._placeless(source[span.start : span.end])
            is_prose = text.startswith("#") or text.endswith(('"""', "'''"))
            return self._nameless(text) if is_prose or "/" in text else text

        tokens = (token for each in script_secrets.statements(source) or () for token in each)
        texts = (Span(token.start, token.end) for token in tokens if script_secrets.contents(token))
        return masked(source, texts, clean)

    def _placeless(self, text: str) -> str:
        for folder in self._folders:
            inside = rf"(?<![\w.]){re.escape(folder)}(/|(?![\w.-]))"
            text = re.sub(inside, lambda found: "" if found[1] else ".", text)
        for pattern, replacement in _PATHS:
            text = pattern.sub(replacement, text)
        return _MAIL.sub(lambda found: found[0] if "@self." in found[0] else "<mail>", text)

    def _nameless(self, text: str) -> str:
        return self._names.sub("someone", text) if self._names else text
