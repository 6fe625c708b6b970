"""The shell lines that a notebook can do without: those that install, or only look. No I/O."""

import re
import shlex

LONGEST = 20_000  # characters of one line
_PIP = r"(?:uv |(?:python[\d.]*|\{sys\.executable\}) -m )?pip3?(?: -\S+)*"
_INSTALLS = re.compile(rf"{_PIP} install ")
_ONLY_LOOKS = re.compile(
    r"(?:nvidia-smi|rocm-smi|ls|pwd|cd|echo|cat|head|tail|grep|wc|free|df|du|lscpu|nproc|uname"
    rf"|which|whoami|printenv|date|{_PIP} (?:list|show|freeze|uninstall)|[\w.+-]+ (?:--version|-V)"
    r"|python[\d.]* -m torch\.utils\.collect_env)(?: .*)?"
    r"|python[\d.]* -c import [\w, ]+; ?print\([\w.]+\.__version__\)|"
)
_DISCARDED = re.compile(r"(?:[12&]?> ?/dev/null|2>&1)")
_INDEX_OPTIONS = (
    *("-i", "-f", "--index-url", "--extra-index-url", "--find-links", "--trusted-host"),
    *("--no-binary", "--only-binary"),
)
_NEED_FILES = ("-r", "-c", "-e", "-t", "--requirement", "--constraint", "--editable", "--target")


def installed_by(line: str) -> list[str] | None:
    """The packages that the line installs. None if it may do anything else that matters."""
    if len(line) > LONGEST or re.search(r"`|\$\(", line):
        return None
    lexer = shlex.shlex(_DISCARDED.sub("", line), posix=True, punctuation_chars=";&|")
    lexer.whitespace_split = True
    commands: list[list[str]] = [[]]
    try:
        for word in lexer:
            if word.strip(";&|"):
                commands[-1].append(word)
            else:
                commands.append([])
    except ValueError:
        return None
    packages: list[str] = []
    for words in commands:
        text = " ".join(words)
        if _INSTALLS.match(text):
            named = _packages(words[words.index("install") + 1 :]) if "install" in words else None
            if named is None:
                return None
            packages += named
        elif ">" in text or not _ONLY_LOOKS.fullmatch(text):
            return None
    return packages


def _packages(arguments: list[str]) -> list[str] | None:
    packages, words = [], iter(arguments)
    for word in words:
        if word.startswith(_NEED_FILES):
            return None
        if word in _INDEX_OPTIONS:
            next(words, "")
        elif not word.startswith("-"):
            packages.append(word)
    return packages
