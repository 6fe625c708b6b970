"""`PYTHONPATH=tests python -m frozen.record NAME` freezes the installed torchbisect as NAME.

Run it once for a release that changes what is stored or offered. Never record a folder again.
"""

import json
import signal
import sys
import tempfile
from pathlib import Path

from frozen import interface, stores
from frozen.world import NIGHT, FrozenSite
from standins.watching import eventually
from standins.wheels import PYTHON

ENDS = ("--good", "2.5", "--bad", "2.9.1")


def fill(site):
    """The ID of each run, by what it is an example of."""
    runs = {}

    def note(name):
        runs[name] = site.json("status")["id"]

    def finish(name, code, *words):
        site.bisect(*words, code=code)
        note(name)

    def cut_short(name, number, *words):
        (site.root / "hold").touch()
        process = site.spawn(*words)
        eventually((site.root / "held").exists)
        process.send_signal(number)
        process.wait()
        (site.root / "hold").unlink()
        note(name)
        eventually(lambda: not any((site.cache / "work").iterdir()))
        (site.root / "held").unlink()

    finish("files", 0, "start", "sac", *ENDS)
    finish("commit", 0, "start", "sac", "--set=ac=full", *ENDS, "--torch-repo", site.history.path)
    finish("metric", 0, "start", "sac", "--set=ac=none", *ENDS, "--metric=loss", "--depth=release")
    finish("command", 0, "run", "shell", "--torch", "2.8")
    finish("budget", 1, "start", "slow", *ENDS, "--budget", "0.001")
    cut_short("interrupted", signal.SIGINT, "start", "slow", *ENDS, "--depth=release")
    cut_short("killed", signal.SIGKILL, "run", "slow", "--torch=2.9.1,2.6", "--rerun", "--jobs=1")
    site.night(1)
    finish("green night", 0, *NIGHT)
    site.night(2, loss=3.0)
    site.night(3, broken=True, loss=3.0)
    finish("red night", 1, *NIGHT)
    return runs


def shown(site, runs):
    commands = [(name, id) for id in runs.values() for name in ("show", "status", "logs")]
    commands.append(("show", runs["red night"], "--against", runs["green night"]))
    probe = site.json("logs", runs["red night"])["probes"][0]["id"]
    return {" ".join(words): site.json(*words) for words in (*commands, ("logs", probe))}


def main(name):
    release = Path(__file__).with_name(name)
    release.mkdir()
    with tempfile.TemporaryDirectory() as root, FrozenSite(Path(root)) as site:
        runs = fill(site)
        stores.freeze(site, release)
        stores.write(release / "shown.json", shown(site, runs), site.root)
        about = {"python": PYTHON, "runs": runs}
        (release / "about.json").write_text(json.dumps(about, indent=2) + "\n")
        lines = {*interface.flags(), *interface.config_keys(), *interface.json_keys(site)}
        (release / "interface.txt").write_text("".join(f"{line}\n" for line in sorted(lines)))


if __name__ == "__main__":
    main(sys.argv[1])
