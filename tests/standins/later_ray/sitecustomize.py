"""On PYTHONPATH, it gives the pool's driver a Ray that has renamed the private names in use.

Each module that it has loaded so leaves a file in the folder `$RENAMED`.
"""

import os
import re
import sys
from importlib.machinery import PathFinder, SourceFileLoader

NAMES = {
    "ray._private.node": r"(?:def |self\.)start_(?:monitor|api_server|log_monitor)\b",
    "ray._private.services": r"\b(?:start_ray_process|RAYLET_EXECUTABLE)\b",
    # Only the argument: Ray's compiled code reads the attribute.
    "ray.util.scheduling_strategies": r"(?<![.\w])_spill_on_unavailable\b",
}


class Renamer(SourceFileLoader):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        spec = PathFinder.find_spec(name, path) if name in NAMES else None
        if spec:
            spec.loader = cls(name, spec.origin)
        return spec

    def get_code(self, name):
        source = re.sub(NAMES[name], r"\g<0>_renamed", self.get_source(name))
        open(os.path.join(os.environ["RENAMED"], name), "w").close()
        return compile(source, self.path, "exec")


if "torchbisect_workers.pool.driver" in sys.orig_argv:
    sys.meta_path.insert(0, Renamer)
