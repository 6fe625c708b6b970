"""Prints this interpreter's packages and torch as JSON, without importing torch."""

from __future__ import annotations

import hashlib
import importlib.util
import json
import os
import re
import sys
import sysconfig

NO_PACKAGES = "--no-packages"
_NOT_CODE = ("__pycache__", "include", "csrc", "share", "test")


def parse_version(text: str) -> tuple[str | None, str | None]:
    """`__version__` and `git_version` in the text of torch's version.py."""
    version = re.search(r"""^__version__\b[^=\n]*=\s*['"]([^'"]+)""", text, re.MULTILINE)
    commit = re.search(r"""^git_version\b[^=\n]*=\s*['"]([0-9a-f]{7,40})['"]""", text, re.MULTILINE)
    return version[1] if version else None, commit[1] if commit else None


def read_version(folder: str) -> tuple[str | None, str | None]:
    """`__version__` and `git_version` of the torch package in this folder."""
    try:
        with open(os.path.join(folder, "version.py"), encoding="utf-8", errors="replace") as file:
            return parse_version(file.read())
    except OSError:
        return None, None


def fingerprint(folder: str) -> str:
    """A digest that changes when a file of torch is edited or rebuilt.

    It works in a checkout as in site-packages.
    """
    hasher = hashlib.sha256()
    for parent, folders, files in os.walk(folder):
        skipped = _NOT_CODE if parent == folder else _NOT_CODE[:1]
        folders[:] = sorted(name for name in folders if name not in skipped)
        for name in sorted(files):
            try:
                status = os.stat(f"{parent}/{name}")
            except OSError:
                continue
            path = f"{parent[len(folder) :]}/{name}"
            hasher.update(os.fsencode(f"{path} {status.st_size} {status.st_mtime_ns}\n"))
    return hasher.hexdigest()[:20]


def installed() -> dict[str, str]:
    from importlib import metadata

    packages: dict[str, str] = {}
    for distribution in metadata.distributions():
        fields = distribution.metadata
        if fields and fields["Name"] and fields["Version"]:
            packages.setdefault(re.sub(r"[-_.]+", "-", fields["Name"]).lower(), fields["Version"])
    return packages


def describe(packages: dict[str, str]) -> dict[str, object]:
    spec = importlib.util.find_spec("torch")
    folder = os.path.dirname(spec.origin) if spec and spec.origin else None
    version, commit = read_version(folder) if folder else (None, None)
    return {
        "python": "{}.{}".format(*sys.version_info),
        "prefix": sys.prefix,
        "path": [entry for entry in sys.path if os.path.isdir(entry)],
        "packages": packages,
        "torch": folder,
        "version": version or packages.get("torch"),
        "commit": commit,
        "free_threaded": bool(sysconfig.get_config_var("Py_GIL_DISABLED")),
    }


if __name__ == "__main__":
    found = describe({} if NO_PACKAGES in sys.argv else installed())
    print("\n" + json.dumps(found))  # a .pth file may have printed something
