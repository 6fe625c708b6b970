"""The lock: requirements.txt with one pinned package a line, for both installers."""

import re
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

from torchbisect_workers.blobs import Blobs
from torchbisect_workers.envs.files import link_or_copy
from torchbisect_workers.errors import UntestableError
from torchbisect_workers.types import Wheel

NAMED = "wheel-names"  # under the cache: links that give a blob the file name that installers need
_LOCAL = "file://${TORCHBISECT_WHEELS}"
_LOCAL_WHEEL = re.compile(re.escape(_LOCAL) + r"/([0-9a-f]{64})/([\w.%+!-]+\.whl)")
_LINE = re.compile(r"([A-Za-z0-9][\w.-]*)(?:\[[^]]*\])?\s*(?:===?\s*([^\s;]+)|@\s*(\S+))")


def normalised(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def wheel_name(filename: str) -> str:
    return normalised(filename.split("-")[0])


def wheel_version(filename: str) -> str:
    return filename.split("-")[1]


def wheel_line(wheel: Wheel) -> str:
    if wheel.url is None:
        url = f"{_LOCAL}/{wheel.sha256}/{quote(wheel.filename)}"
    else:
        url = wheel.url.partition("#")[0] + (f"#sha256={wheel.sha256}" if wheel.sha256 else "")
    return f"{wheel_name(wheel.filename)} @ {url}"


def pins(text: str) -> dict[str, str]:
    """Each package's line. Comments, options, extras and markers are dropped."""
    found = {}
    for match in filter(None, map(_LINE.match, text.splitlines())):
        name = normalised(match[1])
        found[name] = f"{name}=={match[2]}" if match[2] else f"{name} @ {match[3]}"
    return found


def text_of(lines: dict[str, str]) -> str:
    return "".join(f"{lines[name]}\n" for name in sorted(lines))


def versions(text: str) -> dict[str, str]:
    """A URL that names no wheel stands for its own version."""
    return {name: _version(line) for name, line in pins(text).items()}


def _version(line: str) -> str:
    url = line.partition(" @ ")[2]
    if not url:
        return line.partition("==")[2]
    filename = unquote(urlsplit(url).path.rpartition("/")[2])
    return wheel_version(filename) if filename.endswith(".whl") else url


def blobs_in(text: str) -> list[str]:
    return [match[1] for match in _LOCAL_WHEEL.finditer(text)]


def for_this_machine(text: str, cache: Path) -> str:
    """Point local wheels at files. Their paths are stable, so that uv unpacks each only once."""

    def place(match: re.Match[str]) -> str:
        filename = Path(unquote(match[2])).name
        named, blob = cache / NAMED / match[1] / filename, Blobs(cache).path(match[1])
        if not named.exists():
            if not blob.exists():
                raise UntestableError(f"{filename} is no longer in {cache}; run the command again.")
            named.parent.mkdir(parents=True, exist_ok=True)
            link_or_copy(str(blob), str(named))
        return named.as_uri()

    return _LOCAL_WHEEL.sub(place, text)
