"""What a working folder of its own costs each probe, when the user's is large."""

from collections.abc import Iterator
from pathlib import Path

from speed.matrix import TORCH
from speed.measuring import BIN, Row, Words, require, timed

FILES, DATA, PROBES = 100_000, 50 * 10**9, 40
SCRIPT = "open('0/0', 'a').write('1'); open('last.pt', 'x').write('1')\n"
# A user namespace in which no further one can be made, nor any mount
WITHOUT_MOUNTS = (
    *("unshare", "--map-root-user", "sh", "-c"),
    'echo 0 | tee /proc/sys/user/max_user_namespaces >/proc/sys/user/max_mnt_namespaces; "$@"',
    "sh",
)


def folder(scratch: Path) -> Iterator[Row]:
    small, large = _filled(scratch / "small", 1), _filled(scratch / "large", FILES)
    _seconds(small, 1, ())  # installs
    plain = _seconds(small, PROBES, ()) - _seconds(small, 1, ())
    first = _seconds(large, 1, WITHOUT_MOUNTS)
    copied = (_seconds(large, PROBES, WITHOUT_MOUNTS) - first - plain) / (PROBES - 1)
    with (large / "data.bin").open("wb") as sparse:
        sparse.truncate(DATA)
    mounted = (_seconds(large, PROBES, ()) - _seconds(large, 1, ()) - plain) / (PROBES - 1)
    work = f"a working folder of {FILES:,} files"
    yield Row(f"{work} and 50 GB", "one file", f"{mounted:+.2f} s a probe", "1 s", mounted < 1)
    measured = f"{copied:+.2f} s a probe; {first:.0f} s with the first"
    yield Row(f"{work}, where it must be copied", "one file", measured, "1 s", copied < 1)


def _filled(path: Path, files: int) -> Path:
    for number in range(files):
        (path / str(number // 100)).mkdir(parents=True, exist_ok=True)
        (path / str(number // 100) / str(number)).write_text("data")
    (path / "save.py").write_text(SCRIPT)
    return path


def _seconds(path: Path, probes: int, prefix: Words) -> float:
    cells = f"--set=n={','.join(map(str, range(probes)))}"
    words = [BIN / "bisect", "run", "save.py", f"--torch={TORCH}", "--jobs=1", cells, "--json"]
    run = timed([*prefix, *words], {"TORCHBISECT_HOME": path.with_name("home")}, path)
    require([r["status"] for r in run.json["results"]] == ["pass"] * probes, "a probe failed")
    return run.seconds
