"""Tracebacks made to order, and the ways in which a log is changed on its way to a bug report."""

import gzip
import re

SITE = "/env/lib/python3.11/site-packages"


def traceback(error, *frames, rank=None):
    """Each frame is `(file, function, code)`. A file under `torch/` is an installed one."""
    lines = ["Traceback (most recent call last):"]
    for number, (file, function, code) in enumerate(frames or [("train.py", "<module>", "run()")]):
        folder = SITE if file.startswith("torch/") else "/job"
        lines += [f'  File "{folder}/{file}", line {10 + number}, in {function}', f"    {code}"]
    prefix = "" if rank is None else f"[rank{rank}]: "
    return "".join(f"{prefix}{line}\n" for line in [*lines, *error.split("\n")])


def interleaved(text):
    """Each run of lines with rank prefixes, with the ranks taking turns line by line."""

    def shuffle(run):
        turns, lines = {}, []
        for line in run[0].splitlines(keepends=True):
            rank = line.partition(":")[0]
            turns[rank] = turns.get(rank, 0) + 1
            lines.append((turns[rank], line))
        return "".join(line for _, line in sorted(lines, key=lambda pair: pair[0]))

    return re.sub(r"(?m)(?:^\[rank\d+\]:.*\n)+", shuffle, text + "\n")


def _each_line(before, after=""):
    return lambda text: "".join(f"{before}{line}{after}\n" for line in text.split("\n")).encode()


def _coloured(text):
    text = re.sub(
        r'File (".*"), line (\d+)', "File \x1b[35m\\1\x1b[0m, line \x1b[35m\\2\x1b[0m", text
    )
    return re.sub(r"(\w+Error)", "\x1b[1;35m\\1\x1b[0m", text).encode()


VARIANTS = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a bom": lambda text: text.encode("utf-16-be"),
    "windows-1252": lambda text: text.encode("cp1252", "replace"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "colours": _coloured,
    "coloured lines": _each_line("\x1b[31m", "\x1b[0m"),
    "github timestamps": _each_line("2026-07-21T14:19:06.5930000Z "),
    "gh run view": _each_line("test (3.11)\tRun tests\t2026-07-21T14:19:06.5930000Z "),
    "jenkins timestamps": _each_line("[2026-07-21T14:19:06.593Z] "),
    "clock": _each_line("[14:19:06] "),
    "quoted": _each_line("> "),
    "quoted twice": _each_line("> > "),
    "quoted timestamps": _each_line("> 2026-07-21T14:19:06Z "),
    "docker compose": _each_line("trainer-1  | "),
    "ray": _each_line("(RayTrainWorker pid=4242, ip=127.0.0.1) "),
    "indented": _each_line("    "),
    "trailing spaces": _each_line("", "  "),
    "double spaced": _each_line("", "\n"),
    "fenced": lambda text: f"It fails:\n```\n{text}\n```\nAny ideas?\n".encode(),
    "curly quotes": lambda text: re.sub(r'"([^"\n]*)"', r"“\1”", text).encode(),
    "no-break spaces": lambda text: text.replace("  ", "\xa0\xa0").encode(),
    "no indentation": lambda text: re.sub(r"(?m)^ +", "", re.sub(r" +", " ", text)).encode(),
    "no blank lines": lambda text: re.sub(r"\n\s*\n", "\n", text).encode(),
    "interleaved": lambda text: interleaved(text).encode(),
}
