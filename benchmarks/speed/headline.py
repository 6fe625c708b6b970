"""`bisect start repro_sac_cp` from an empty cache, against the same probes run by a script."""

import shutil
import socket
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from speed.measuring import ROOT, Row, bisect, require, timed


def headline(scratch: Path) -> Iterator[Row]:
    home, cache = scratch / "home", scratch / "cache"
    # The baseline stops at two releases, so no lines are searched.
    ours = bisect("start", "repro_sac_cp", "--depth", "commit", "--json", home=home, cache=cache)
    first = ours.json["findings"][0]
    require((first["before"], first["after"]) == ("2.8.0", "2.9.0"), f"it found {first}")
    cells = defaultdict(list)
    for probe in bisect("logs", "--json", home=home, cache=cache).json["probes"]:
        if probe["status"] in ("pass", "fail"):
            cells[probe["torch"]].append((probe["cell"], probe["status"]))
    shutil.rmtree(cache)
    releases = {torch: each for torch, each in cells.items() if torch.replace(".", "").isdigit()}
    parts = [_by_hand(scratch, torch, each) for torch, each in releases.items()]
    theirs, installing = sum(map(sum, parts)), sum(install for install, _ in parts)
    factor = theirs / ours.seconds
    yield Row(
        f"`bisect start repro_sac_cp` to two releases, empty cache:"
        f" {sum(map(len, releases.values()))} probes on {len(releases)} releases",
        f"venv, pip and torchrun: {theirs:.0f} s, {installing:.0f} of them installing",
        f"{ours.seconds:.0f} s, {factor:.1f}x",
        "3x and 300 s",
        factor >= 3 and ours.seconds < 300,
    )


def _by_hand(
    scratch: Path, torch: str, cells: list[tuple[dict[str, str], str]]
) -> tuple[float, float]:
    """Seconds to install and to probe.

    The releases share pip's cache. Removing each venv afterwards is not timed.
    """
    venv = scratch / "venv"
    install = [venv / "bin" / "pip", "install", f"torch=={torch}", "numpy", "setuptools"]
    installing = timed([sys.executable, "-m", "venv", venv]).seconds
    installing += timed(install, {"PIP_CACHE_DIR": scratch / "pip"}).seconds
    probing = 0.0
    for cell, status in cells:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        words = [venv / "bin" / "torchrun", f"--nproc-per-node={cell['cp']}"]
        words += ["--master-addr=127.0.0.1", f"--master-port={port}", "repros/repro_sac_cp.py"]
        variables = {f"BISECT_{axis.upper()}": value for axis, value in cell.items()}
        variables |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        run = timed(words, variables, ROOT, may_fail=True)
        require(run.failed == (status == "fail"), f"by hand, {cell} on {torch} is no {status}")
        probing += run.seconds
    shutil.rmtree(venv)
    return installing, probing
