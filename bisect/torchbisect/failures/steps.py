"""Whether a failure ended a command's last step, as far as the text of its shell script shows."""

import re
import shlex
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from torchbisect.model.records import Signature
from torchbisect_workers.types import Words

RUNS_STEPS = re.compile(r"(?:.*[/.])?(?:(?:ba|da|z|k)?sh|g?make)")
_LONGEST = 100_000  # characters of a script
_LEADS_IN = re.compile(r"if|elif|then|else|do|\w+=.*", re.DOTALL)
_CHECKS_NOTHING = ("set", "export", "unset", "cd", "echo", "printf", "mkdir", "shift", "[", "fi")


def is_in_last_step(failure: Signature, commands: Sequence[Words], workdir: Path) -> bool:
    """True if there is only one step, or the last alone names a file of the failure's stack."""
    steps = [step for words in commands for step in _steps(words, workdir)]
    stems = {PurePosixPath(frame.file).stem for frame in failure.frames}
    naming = [not stems.isdisjoint(re.split(r"[\s/.]", " ".join(step))) for step in steps]
    return len(steps) == 1 or (naming.count(True) == 1 and naming[-1])


def _steps(words: Words, workdir: Path) -> list[Words]:
    at = next((at for at, word in enumerate(words) if RUNS_STEPS.fullmatch(word)), None)
    if at is None:
        return [words]
    try:
        return _of_script(_script(words[at:], workdir))
    except (OSError, ValueError):
        return [words, ()]  # it may have any number


def _script(words: Words, workdir: Path) -> str:
    """The text that a shell is given to run. Raises OSError or ValueError."""
    for before, word in zip(("", *words), words, strict=False):
        if re.fullmatch(r"-[a-z]*c[a-z]*", before):
            return word
        if (workdir / word).is_file() and not word.startswith(("/bin/", "/usr/")):
            return (workdir / word).read_text(encoding="utf-8")
    raise ValueError


def _of_script(text: str) -> list[Words]:
    if len(text) > _LONGEST:
        raise ValueError
    # shlex would take a comment's line end with it, and the # of `$#` for a comment.
    text = re.sub(r"(?m)^[ \t]*#.*", "", text).replace("\\\n", " ")
    lexer = shlex.shlex(text.replace("||", ";").replace("&&", ";"), None, True, ";\n")
    lexer.whitespace, lexer.whitespace_split, lexer.commenters = " \t\r", True, ""
    steps: list[Words] = []
    words: list[str] = []
    for word in (*lexer, ";"):
        if not word.strip(";\n"):
            if words and words[0] not in _CHECKS_NOTHING:
                steps.append(tuple(words))
            words = []
        elif words or not _LEADS_IN.fullmatch(word):
            words.append(word)
    return steps
