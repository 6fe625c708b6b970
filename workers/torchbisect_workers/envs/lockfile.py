"""The lock: requirements.txt with one pinned package a line, for both installers.

`packaging` is imported where it is used: reading a stored lock needs none of it.
"""

import re
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

from torchbisect_workers.blobs import Blobs
from torchbisect_workers.errors import UntestableError
from torchbisect_workers.files import link_or_copy
from torchbisect_workers.types import Wheel

NAMED = "wheel-names"  # under the cache: links that give a blob the file name that installers need
_LOCAL = "file://${TORCHBISECT_WHEELS}"
_LOCAL_WHEEL = re.compile(re.escape(_LOCAL) + r"/([0-9a-f]{64})/([\w.%+!-]+\.whl)")
# What requirements.txt adds to a requirement: a comment, options such as --hash, a continuation.
_TRAILER = re.compile(r"\s+(?:#|--).*|\s*\\$")
_RUNTIME = re.compile(r"nvidia-|cuda-|intel-|onemkl-|rocm-|(pytorch-)?triton")


def normalised(name: str) -> str:
    from packaging.utils import canonicalize_name

    return canonicalize_name(name)


def is_runtime(name: str) -> bool:
    """Whether the package is one of those that a torch build brings for its device."""
    return _RUNTIME.match(name) is not None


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


def pins_in(requirements_txt: str) -> dict[str, str]:
    """The lock's line for each package that is pinned there, by version or by URL.

    Comments, options, extras and markers are dropped.
    """
    from packaging.requirements import InvalidRequirement, Requirement

    found = {}
    for line in requirements_txt.splitlines():
        try:
            parsed = Requirement(_TRAILER.sub("", line))
        except InvalidRequirement:
            continue
        name = normalised(parsed.name)
        exact = [one.version for one in parsed.specifier if one.operator in ("==", "===")]
        if parsed.url:
            found[name] = f"{name} @ {parsed.url}"
        elif exact:
            found[name] = f"{name}=={exact[0]}"
    return found


def pins(lock: str) -> dict[str, str]:
    """Each package's line, as `text_of` was given it.

    The lines are not parsed: an interpreter's lock may hold versions that PEP 440 refuses.
    """
    lines = (line for line in lock.splitlines() if line[:1].isalnum())
    return {line.partition(" @ ")[0].partition("==")[0]: line for line in lines}


def text_of(lines: dict[str, str]) -> str:
    return "".join(f"{lines[name]}\n" for name in sorted(lines))


def versions(text: str) -> dict[str, str]:
    """Each package's version in a lock. For a URL that names no wheel, it is the URL."""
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
    """The lock, with its local wheels pointing at files in this cache.

    Their paths are stable, so that uv unpacks each only once.
    """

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
