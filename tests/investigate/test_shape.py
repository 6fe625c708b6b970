"""The limits that architecture.md sets on records and on how far a function reaches."""

import ast
from pathlib import Path

import torchbisect

SOURCE = Path(torchbisect.__file__).parent
MOST_FIELDS, MOST_OBJECTS = 10, 2


def nodes_under(folder):
    for path in sorted(folder.rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            yield path.relative_to(SOURCE), node


def objects_passed(node):
    """`a.b.c` passes through two. `self` does not count."""
    if isinstance(node, ast.Attribute):
        return 1 + objects_passed(node.value)
    return -1 if isinstance(node, ast.Name) and node.id == "self" else 0


def test_no_record_of_a_search_has_over_ten_fields():
    fields = {
        f"{path}: {node.name}": sum(isinstance(each, ast.AnnAssign) for each in node.body)
        for path, node in nodes_under(SOURCE / "investigate")
        if isinstance(node, ast.ClassDef)
    }
    assert fields["investigate/explain/case.py: Case"] > 0
    assert {name: count for name, count in fields.items() if count > MOST_FIELDS} == {}


def test_no_value_is_read_through_more_than_two_objects():
    nodes = list(nodes_under(SOURCE))
    methods = {id(node.func) for _, node in nodes if isinstance(node, ast.Call)}
    far = [
        f"{path}:{node.lineno}: {ast.unparse(node)}"
        for path, node in nodes
        if id(node) not in methods and objects_passed(node) > MOST_OBJECTS
    ]
    assert far == []
