"""How the program was called."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Invocation:
    argv: tuple[str, ...]
    command: tuple[str, ...] = ()  # the words after `--`
    resumes: str | None = None  # the ID of the run that it goes on with
