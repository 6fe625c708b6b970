from pathlib import Path
from types import SimpleNamespace

import yaml

DEFAULT = Path(__file__).resolve().parent.parent / "conf" / "base.yaml"


def _wrap(node):
    if isinstance(node, dict):
        return SimpleNamespace(**{key: _wrap(value) for key, value in node.items()})
    return node


def load(path=None, overrides=()):
    """Read a YAML file and apply `section.key=value` overrides."""
    tree = yaml.safe_load(Path(path or DEFAULT).read_text())
    for item in overrides:
        dotted, _, raw = item.partition("=")
        *parents, leaf = dotted.split(".")
        node = tree
        for name in parents:
            node = node[name]
        if leaf not in node:
            raise SystemExit(f"unknown setting: {dotted}")
        node[leaf] = yaml.safe_load(raw)
    return _wrap(tree)
