"""What the tensor recorder costs a model of 100 million parameters, in time and in memory."""

from collections.abc import Iterator
from pathlib import Path

from speed.measuring import Row, bisect, require, timed
from torchbisect_workers.envs.pythons import site_packages
from torchbisect_workers.inside import recorders
from torchbisect_workers.inside.tensors import protocol
from torchbisect_workers.launch import hooks

TORCH = "2.10.0"
SCRIPT = Path(__file__).with_name("large_model.py")
STEPS = (2, 20)
TIME, MEMORY = 1.5, 1.1


def observing(scratch: Path) -> Iterator[Row]:
    home = scratch / "home"
    bisect("run", f"--torch={TORCH}", "--", "python", "-c", "", home=home)  # installs the hook
    env = Path(bisect("env", "path", TORCH, home=home).output.strip())
    for steps in STEPS:
        words, folder = [env / "bin" / "python", SCRIPT, str(steps)], scratch / str(steps)
        folder.mkdir()
        settings = hooks.recorder_settings("tensors", folder, site_packages(env))
        variables = {recorders.VARIABLE: settings, protocol.VARIABLE: "{}"}
        plain, seen = (timed(words, {"OMP_NUM_THREADS": "1", **more}) for more in ({}, variables))
        [recording] = folder.glob(f"*{protocol.SUFFIX}")
        text = recording.read_text(encoding="utf-8")
        require(text.count('"stepped"') == steps and "trouble" not in text, "steps are missing")
        slower, larger = float(seen.output) / float(plain.output), seen.peak_mb / plain.peak_mb
        yield Row(
            f"observing 100 million parameters, {steps} steps",
            f"plain: {float(plain.output):.2f} s a step, {plain.peak_mb:,.0f} MB",
            f"{slower:.2f} times the time, and {larger:.2f} times the memory",
            f"{TIME} and {MEMORY}",
            slower <= TIME and larger <= MEMORY,
        )
