"""`PYTHONPATH=benchmarks:tests python -m speed [PART...]`. It exits 1 if a target is missed."""

import sys
import tempfile
from pathlib import Path

from speed.folder import folder
from speed.headline import headline
from speed.history import history
from speed.inductor import inductor
from speed.matrix import matrix
from speed.observing import observing
from speed.overhead import overhead
from speed.scale import scale
from speed.steps import steps
from speed.suite import suite

PARTS = {
    part.__name__: part
    for part in (
        matrix,
        inductor,
        observing,
        suite,
        overhead,
        folder,
        scale,
        steps,
        history,
        headline,
    )
}

if unknown := set(sys.argv[1:]) - PARTS.keys():
    sys.exit(f"no such part: {', '.join(unknown)}. The parts are {', '.join(PARTS)}.")
print("| Work | Baseline | torchbisect | Target |\n|---|---|---|---|")
missed = False
for name in sys.argv[1:] or PARTS:
    with tempfile.TemporaryDirectory(prefix="torchbisect-bench-") as scratch:
        for row in PARTS[name](Path(scratch)):
            print(row, flush=True)
            missed = missed or row.met is False
sys.exit(missed)
