"""One user's files and indexes, which give the same keys in any folder and on any machine.

The frozen stores were made here, so nothing that is hashed into a key may change: the files, the
wheels and the index's address. Add new ones instead.
"""

import io
import sys
import zipfile
from dataclasses import replace

from standins import wheels
from standins.index import USUAL
from standins.repo import History
from standins.site import Site

HOST = "http://index.invalid"  # reached through the loopback index as a proxy, on any port
NIGHT = ("run", "sac", "--torch", "nightly", "--bisect", "--fail-on", "new")

CONFIG = """
    name: frozen
    repros:
      sac:
        script: sac.py
        axes: {ac: [none, full, offload]}
        metrics: {loss: {compare: lower}}
        known: [{cell: {ac: offload}, match: no offload, why: not written yet}]
      slow: {script: slow.py}
      shell: {command: python sac.py, files: [sac.py], env: {BISECT_AC: none}, setup: "true"}
"""
SAC = """
    import os
    from torch import ops
    assert os.path.isdir(os.environ["BISECT_OUT"])
    print(f"loss={ops.LOSS}")
    if os.environ["BISECT_AC"] == "offload":
        raise NotImplementedError("no offload on this device")
    if os.environ["BISECT_AC"] == "full":
        ops.recompute()
"""
SLOW = """
    import os, time, torch
    from torch import ops
    while os.path.exists("../hold") and not torch.__version__.startswith(("2.5", "2.9.1")):
        open("../held", "w").close()
        time.sleep(0.05)
    ops.recompute()
"""
LOG = """
    Traceback (most recent call last):
      File "train.py", line 3, in <module>
        ops.recompute()
    RuntimeError: view size is not compatible
"""

# An outcome's key holds the processor and the system.
_ON_ONE_MACHINE = """
import platform
from torchbisect_workers import machine
from torchbisect.cli import main
platform.machine = lambda: "x86_64"
machine._processor, machine._system = (lambda: "a processor"), (lambda: "a system")
main()
"""
_INHERITED = ("PATH", "HOME")
_OURS = ("TORCHBISECT_", "UV_", "PIP_", "COLUMNS")


def ops(broken=False, loss=1.0):
    body = 'raise RuntimeError("view size is not compatible")' if broken else "pass"
    return {"torch/ops.py": f"LOSS = {loss}\n" + "#\n" * 9 + f"def recompute():\n    {body}\n"}


class FrozenSite(Site):
    program = (sys.executable, "-c", _ON_ONE_MACHINE)

    def __init__(self, root):
        super().__init__(root)
        self.root = root
        self.index.entries.clear()
        self._add(wheels.package("numpy", "2.2.6"), USUAL)
        self._add(wheels.package("setuptools", "75.0.0"), USUAL)
        for name, text in {"matrix.yaml": CONFIG, "sac.py": SAC, "slow.py": SLOW}.items():
            self.write(name, text)
        self.write("train.log", LOG)
        history = self.history = History(root / "pytorch", ops())
        for minor in (5, 6, 7, 8):
            history.land(f"Tidy {minor}", {f"torch/tidy{minor}.py": ""})
            self._publish(f"2.{minor}.0", "whl/cpu", history.tips["main"])
        history.land("Raise the loss", ops(loss=2.0))
        self._publish("2.9.0", "whl/cpu", history.tips["main"])
        history.land("Tidy again", {"torch/tidy.py": ""})
        history.land("Recompute views", ops(broken=True, loss=2.0))
        history.land("Tidy once more", {"torch/tidy.py": "\n"})
        self._publish("2.9.1", "whl/cpu", history.tips["main"])

    def night(self, day, **behaviour):
        version = f"2.10.0.dev202510{day:02}"
        self._publish(version, "whl/nightly/cpu", wheels.commit_for(version), ops(**behaviour))

    @property
    def variables(self):
        kept = {
            name: value.replace(self.index.url, HOST)
            for name, value in super().variables.items()
            if name in _INHERITED or name.startswith(_OURS)
        }
        return {**kept, "HTTP_PROXY": self.index.url, "NO_PROXY": "127.0.0.1,localhost"}

    def _publish(self, version, shelf, commit, files=None):
        files = {
            **(files or self.history.shipped(commit)),
            "torch/version.py": f"__version__ = '{version}+cpu'\ngit_version = '{commit}'\n",
        }
        self._add(wheels.package("torch", f"{version}+cpu", files), shelf)

    def _add(self, wheel, shelf):
        """Uncompressed, since a wheel's hash must not depend on the machine's zlib."""
        data = io.BytesIO()
        with zipfile.ZipFile(io.BytesIO(wheel.data)) as old, zipfile.ZipFile(data, "w") as new:
            for entry in old.infolist():
                new.writestr(entry, old.read(entry), zipfile.ZIP_STORED)
        self.index.add(replace(wheel, data=data.getvalue()), shelf)
