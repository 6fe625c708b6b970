"""Stack frames without the machine's paths, and which of them say something."""

import re
from collections.abc import Sequence
from functools import lru_cache

from torchbisect.model.records import Frame
from torchbisect_workers.redact import redact

FRAME = re.compile(r'\s*File "([^"]{1,1000})", line (\d{1,9}|\?\?\?)(?:,? in (.{1,200}))?$')

_INSTALLED = re.compile(r".*/(?:site|dist)-packages/(.+)")
_TORCH_CHECKOUT = re.compile(
    r".*/(?:pytorch[^/]*/(?=torch/)|(?=torch/(?:_\w+|amp|ao|autograd|cuda|distributed|export|fx|jit"
    r"|library|multiprocessing|nn|optim|overrides|testing|utils)[/.]))(.+)"
)
_STDLIB = re.compile(r".*/(?:lib(?:64)?/python\d\.\d+t?|Lib)/(.+)")
_GENERATED = re.compile(r"<eval_with_key>|.*/c[a-z0-9]{51}\.py$")
_OURS = re.compile(
    r"(?:^|/)torchbisect_workers/inside/|(?:^|/)runpy\.py$|<frozen runpy>|: torchbisect>"
)

# Frames that any call passes through, or that raise on behalf of any caller.
_GENERIC_FILES = re.compile(
    r"<|stdlib/|_pytest/|pluggy/|numpy/testing/|torch/(?:_ops|_tensor|_compile|overrides|__init__"
    r"|_dynamo/(?:exc|eval_frame|external_utils)|autograd/(?:__init__|graph|function)"
    r"|nn/modules/module|testing/.*|utils/_(?:contextlib|stats|device))\.py"
)
_GENERIC_FUNCTIONS = re.compile(
    r"_?(?:unimplemented|raise_|reraise|torch_check|check_with)|__torch_(?:dispatch|function)__"
)


@lru_cache(maxsize=4096)
def frame_at(path: str, function: str, line: str = "0", code: str = "") -> Frame | None:
    """A frame without the machine's paths. None if it belongs to what started the script."""
    file = _short(path)
    if file is None:
        return None
    return Frame(file, function, redact(code), int(line) if line.isdigit() else 0)


def _short(path: str) -> str | None:
    path = path.replace("\\", "/")
    if _OURS.search(path):
        return None
    if _GENERATED.match(path):
        return "<generated>"
    if found := _INSTALLED.match(path) or _TORCH_CHECKOUT.match(path):
        return found[1]
    if found := _STDLIB.match(path):
        return f"stdlib/{found[1]}"
    return path.rpartition("/")[2]


def is_users(frame: Frame) -> bool:
    if frame.file in ("<string>", "<stdin>"):
        return True
    return "/" not in frame.file and not frame.file.startswith("<")


@lru_cache(maxsize=4096)
def _is_generic_place(file: str, function: str) -> bool:
    return bool(_GENERIC_FILES.match(file) or _GENERIC_FUNCTIONS.match(function))


def is_generic(frame: Frame) -> bool:
    return not is_users(frame) and _is_generic_place(frame.file, frame.function)


def telling(frames: Sequence[Frame]) -> list[Frame]:
    return [frame for frame in frames if not is_generic(frame)]


def location(frame: Frame) -> tuple[str, str]:
    """The file and function by which frames are compared.

    A user's script may be copied under another name, so its file is left empty.
    """
    return "" if is_users(frame) else frame.file, frame.function
