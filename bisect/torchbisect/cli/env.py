"""`bisect env`."""

import sys
import time
from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from torchbisect.cli import options, output
from torchbisect.model.errors import UsageError
from torchbisect.model.words import count, short
from torchbisect.request import RunRequest
from torchbisect_workers.envs import Cache, CachedEnvironment
from torchbisect_workers.files import readable
from torchbisect_workers.locking import require_shared_locks


def _cache() -> Cache:
    settings = options.settings()
    return Cache(settings.cache, settings.cache_size)


def list_all(as_json: bool) -> int:
    cache = _cache()
    entries, size = cache.entries(), cache.size()
    if as_json:
        output.print_json({"environments": _rows(entries), "bytes": size, "budget": cache.budget})
        return 0
    rows = [
        (
            short(entry.label) + (" (overlay)" if entry.overlay else ""),
            entry.python,
            readable(entry.size),
            "now" if entry.in_use else time.strftime("%F %R", time.localtime(entry.last_used)),
            str(entry.path),
        )
        for entry in entries
    ]
    if rows:
        output.print_rows([("torch", "python", "size", "last used", "folder"), *rows])
    total = f"{readable(size)} of {readable(cache.budget)}, with shared files counted once"
    print(f"{count(len(entries), 'environment')} in {cache.root}: {total}")
    return 0


def prune(everything: bool, as_json: bool) -> int:
    cache = _cache()
    require_shared_locks(cache.root, "TORCHBISECT_CACHE")
    gone, size = cache.prune(everything), cache.size()
    if as_json:
        output.print_json({"removed": _rows(gone), "bytes": size, "budget": cache.budget})
    else:
        hint = "" if everything else " --all removes all that is not in use."
        print(
            f"Removed {count(len(gone), 'environment')}. The cache holds {readable(size)} of"
            f" {readable(cache.budget)}.{hint}"
        )
    return 0


def path(spec: str, name: str | None, request: RunRequest) -> int:
    from torchbisect import config
    from torchbisect.cli.session import Wiring
    from torchbisect.model.options import SearchOptions
    from torchbisect.store import Store

    settings = options.settings(request)
    if name:
        request = replace(request, repros=[name])
    else:  # a command that needs nothing stands for "torch alone"
        request = replace(request, command=(Path(sys.executable).name,))
    plans = config.plan(config.load(request.config), options.selection(request), settings.home)
    repro = plans[0].repro
    with closing(Wiring(settings, SearchOptions(), Store(settings.home), "env", [spec])) as wiring:
        context = wiring.context(repro)
        build = context.runnable(context.catalog.resolve(spec))
        if build.unavailable:
            raise UsageError(f"{spec} cannot be installed: {build.unavailable}")
        environments = wiring.prober.environments
        with environments.environment(repro, build) as environment:
            found = {"path": str(environment.path), "python": str(environment.python)}
    if request.json:
        output.print_json({"torch": build.label, **found})
    else:
        print(found["path"])
    return 0


def _rows(entries: Iterable[CachedEnvironment]) -> list[dict[str, object]]:
    return [
        {"torch": e.label, "version": e.version, "python": e.python, "path": str(e.path)}
        | {"bytes": e.size, "last_used": e.last_used, "in_use": e.in_use, "overlay": e.overlay}
        for e in entries
    ]
