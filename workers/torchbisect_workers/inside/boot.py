"""`python boot.py MODULE ARG...` runs a module of this folder without the tool's other packages."""

import os
import sys

if __name__ == "__main__":
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if entry != here]
    # Under their full names these modules cannot be mistaken for a repro's own.
    sys.path.insert(0, os.path.dirname(os.path.dirname(here)))
    __import__("torchbisect_workers.inside")
    del sys.path[0]
    name = f"torchbisect_workers.inside.{sys.argv[1]}"
    __import__(name)
    sys.modules[name].main(*sys.argv[2:])
