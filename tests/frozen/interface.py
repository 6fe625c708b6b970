"""The public interface of the installed torchbisect, as sets of lines that may only grow."""

import json
import re
from pathlib import Path

import typer

from torchbisect.cli.app import app

# Keys below these are users' own names: axes, metrics, packages and files.
_USERS_KEYS = ("cell", "cells", "workaround", "metrics", "moved", "package_changes", "files")


def flags(command=None, path="bisect"):
    """Each command, argument, flag, choice and default."""
    command = command or typer.main.get_command(app)
    yield path
    positions = [each for each in command.params if each.param_type_name == "argument"]
    for parameter in command.params:
        names = parameter.opts
        if parameter in positions:
            names = [f"argument {positions.index(parameter) + 1}"]
        for name in names:
            takes = "nothing" if getattr(parameter, "is_flag", False) else "a value"
            many = parameter.multiple or parameter.nargs == -1
            yield f"{path} {name} takes {takes}{', repeated' * many}, default {parameter.default}"
    help = command.get_help(typer.Context(command))
    for name, choices in re.findall(r"(?m)^  (--[\w-]+) \W([\w-]+\|[\w|-]+)", help):
        yield from (f"{path} {name}={choice}" for choice in choices.split("|"))
    for name, inner in getattr(command, "commands", {}).items():
        yield from flags(inner, f"{path} {name}")


def config_keys():
    """From the published schema, which another test holds equal to the code's."""
    schema = json.loads((Path(__file__).parents[2] / "docs/matrix.schema.json").read_text())

    def below(node, path):
        if "$ref" in node:
            node = schema["$defs"][node["$ref"].rpartition("/")[2]]
        for key, inner in node.get("properties", {}).items():
            yield f"{path}.{key}"
            yield from below(inner, f"{path}.{key}")
        yield from (f"{path}={choice}" for choice in node.get("enum", ()))
        for inner in (*node.get("anyOf", ()), node.get("items"), node.get("additionalProperties")):
            if isinstance(inner, dict):
                yield from below(inner, path)

    return below(schema, "config")


def keys_of(value, path):
    if isinstance(value, list):
        for item in value:
            yield from keys_of(item, path)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield f"{path}.{key}"
            if key not in _USERS_KEYS or path == "list.repros":
                yield from keys_of(item, f"{path}.{key}")


def json_keys(site):
    """Of the commands that show no stored run. The frozen store covers those that do."""
    commands = {
        "list": ("list",),
        "versions": ("versions",),
        "triage": ("triage", "train.log"),
        "comment": ("comment", "--pr", "1", "--github-repo", "a/b", "--dry-run"),
        "env path": ("env", "path", "2.8"),
        "env list": ("env", "list"),
        "env prune": ("env", "prune", "--all"),
        "doctor": ("doctor", "--ray-address", "127.0.0.1:no-port"),
    }
    for name, words in commands.items():
        yield from keys_of(site.json(*words), name)
    (site.folder / "matrix.yaml").unlink()
    yield from keys_of(site.json("init"), "init")
