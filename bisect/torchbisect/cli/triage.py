"""`bisect triage`: what failed in a log, and the search to run for it from this folder."""

import os
import shlex
import sys
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from torchbisect import config
from torchbisect.cli import options, output
from torchbisect.config.loading import FILE_NAME, bundled_path, with_bundled
from torchbisect.failures import triage as reader
from torchbisect.failures.triage import ReproWords, operand
from torchbisect.model.errors import UsageError
from torchbisect.model.records import Run
from torchbisect.model.text import plain
from torchbisect.reports.repeat import as_typed
from torchbisect.reports.triage import to_json, to_text
from torchbisect.request import CELLS, PROBE, Request, StartRequest
from torchbisect.store import Store
from torchbisect_workers.files import shortest_path
from torchbisect_workers.redact import MASK, PLACEHOLDER


def triage(log: str, config_path: str | None, as_json: bool) -> int:
    patterns = config.failure_patterns(config.load(config_path))
    store = Store(options.settings().home)
    naming = partial(_words_for, store, config_path)
    try:
        with nullcontext(sys.stdin.buffer) if log == "-" else open(log, "rb") as stream:
            found = reader.triage(stream, patterns, store.failures(), log, naming)
    except OSError as error:
        raise UsageError(f"cannot read {log}: {error.strerror}. Give a log's path, or -.") from None
    if reader.PLACEHOLDER in (found.next or reader.PLACEHOLDER) and _holds_a_repro(Path(log)):
        found = replace(found, next=shlex.join(["bisect", "start", operand(log)]))
    if as_json:
        output.print_json(to_json(found))
    else:
        print(plain(to_text(found)).rstrip("\n"))
    return 0 if found.signatures else 1


def _holds_a_repro(path: Path) -> bool:
    from torchbisect.config import pasted
    from torchbisect.config.document import decode
    from torchbisect.config.pasted import issues

    is_text = path.suffix in (".md", ".txt") and path.is_file()
    if not is_text or path.stat().st_size > pasted.LARGEST_TEXT:
        return False
    try:
        issues.read(path, decode(path.read_bytes()), ())
    except UsageError:  # as `bisect start` would say
        return False
    return True


def _words_for(
    store: Store, config_path: str | None, repro: str, run_id: str | None
) -> ReproWords | None:
    """How to name a repro of that run, or else of the config. None if it cannot be run."""
    if run_id is None:
        return _words_of(StartRequest(repro=repro, config=config_path or None))
    with suppress(UsageError):  # the run was forgotten, or its config is gone
        if request := _from_this_folder(store.source_of(store.load_run(run_id)), repro):
            line = " ".join(request.to_argv())
            if MASK not in line and not PLACEHOLDER.search(line):
                return _words_of(request)
    return None


def _words_of(request: StartRequest) -> ReproWords:
    _start, *own = replace(request, command=()).to_argv()
    return ReproWords(tuple(own), request.command)


def _from_this_folder(run: Run, repro: str) -> StartRequest | None:
    """A search of one repro as that run ran it, with its paths made to work from here."""
    request = Request.from_argv(run.argv)
    is_command = bool(request.command) and not request.operands
    if is_command or len(request.operands) == 1:
        search = request.keeping(StartRequest, PROBE, CELLS)
    else:  # of several repros, the cells may be another's
        search = request.keeping(StartRequest, PROBE)
    requirements = [_if_path(word, run.cwd) for word in search.requirements or ()]
    search = replace(search, config=None, requirements=requirements or None)
    if is_command:  # nothing tells which of its words are paths
        paths = (word for word in search.command if word.endswith((".py", ".sh")))
        runs_here = run.cwd == os.getcwd() and all(map(os.path.exists, paths))
        return search if runs_here else None
    search = replace(search, command=tuple(_if_path(word, run.cwd) for word in search.command))
    typed = as_typed(repro, request.operands)
    its_config = config.load(_config_path(request.config, run.cwd))
    if typed in with_bundled(its_config):
        if its_config.path != config.load(None).path:
            search = replace(search, config=_from_here(str(its_config.path), run.cwd))
        return replace(search, repro=typed)
    script = _from_here(typed, run.cwd)
    return replace(search, repro=script) if os.path.isfile(script) else None


def _config_path(given: str | None, cwd: str) -> Path:
    if given is not None:
        return Path(cwd, os.path.expanduser(given))
    beside = (Path(cwd, name) for name in (FILE_NAME, "matrix.yml"))
    return next(filter(Path.exists, beside), bundled_path())


def _if_path(word: str, cwd: str) -> str:
    name, equals, path = word.partition("=") if word.startswith("-") else ("", "", word)
    is_path = ("/" in path or "." in path) and os.path.exists(os.path.join(cwd, path))
    if not is_path or cwd == os.getcwd() or os.path.isabs(path):
        return word
    moved = _from_here(path, cwd)
    return name + equals + (moved if "/" in moved else f"./{moved}")


def _from_here(path: str, cwd: str) -> str:
    full = os.path.normpath(os.path.join(cwd, os.path.expanduser(path)))
    return operand(shortest_path(full))
