"""A gathered program prints what its modules did."""

import subprocess
import sys
import textwrap

import pytest

from torchbisect.reduce.finishing import with_variables_inside
from torchbisect.reduce.gather import MAIN, Source, gather
from torchbisect.reduce.script import Invocation, invoked, switched_off

PROGRAMS = {
    "one name for different things": {
        "main.py": "import a\nfrom b import size\ndef f(): return 0\nprint(f(), a.f(), size())",
        "a.py": "LIMIT = 1\ndef f():\n    return LIMIT",
        "b.py": "LIMIT = 2\ndef len(x):\n    return LIMIT\ndef size():\n    return len('abc')",
    },
    "a built-in that another module hides": {
        "main.py": "import a\nprint(len('abc'), a.len(0))",
        "a.py": "def len(x):\n    return -1",
    },
    "a local with the name of what it calls": {
        "main.py": "import a\ndef f():\n    model = a.model(2)\n    return model\nprint(f())",
        "a.py": "def model(n):\n    return n * n",
    },
    "relative imports and a registry": {
        "main.py": "from pkg import TABLE\nimport pkg.parts.one as one\nprint(TABLE, one.NAME)",
        "pkg/__init__.py": "from .table import TABLE\nfrom . import parts",
        "pkg/table.py": "TABLE = []",
        "pkg/parts/__init__.py": "from . import one, two",
        "pkg/parts/one.py": "from ..table import TABLE as T\nNAME = __name__\nT.append(1)",
        "pkg/parts/two.py": "from pkg import table\ntable.TABLE.append(2)",
    },
    "a package with no __init__": {
        "main.py": "import space.a\nprint(space.a.X)",
        "space/a.py": "X = 3\nif __name__ == '__main__':\n    print('never')",
    },
    "a star": {
        "main.py": "from a import *\nprint(X, os.sep, f())",
        "a.py": "import os\nX = _y = 1\ndef f():\n    return _y",
    },
    "stars in a cycle": {
        "main.py": "from a import *\nprint(A, B)",
        "a.py": "A = 1\nfrom b import *",
        "b.py": "from a import *\nB = A + 1",
    },
    "a star with __all__, and a name under a condition": {
        "main.py": "lr = 1\nfrom a import *\nfrom b import *\nprint(lr, X, DEVICE)",
        "a.py": "__all__ = ['X']\nX = lr = 2",
        "b.py": "if len('a'):\n    DEVICE = 'cpu'",
    },
    "paths from __file__": {
        "main.py": "import os, a\nprint(os.path.relpath(a.OUT))",
        "a.py": "import os\nOUT = os.path.dirname(__file__) + '/tmp'",
    },
    "state of another module": {
        "main.py": "import a\ndef f():\n    a.n = 5\n    a.bump()\nf()\nprint(a.n)",
        "a.py": "n = 0\ndef bump():\n    global n\n    n += 1",
    },
    "an import in a function, against a cycle": {
        "main.py": "import a\nprint(a.make().name)",
        "a.py": "def make():\n    from b import Child\n    return Child()\nclass Base: name = 1",
        "b.py": "from a import Base\nclass Child(Base):\n    pass",
    },
    "an import that may fail": {
        "main.py": "try:\n    from a import f\nexcept ImportError:\n    f = None\nprint(f())",
        "a.py": "def f():\n    return 7",
    },
    "a module as a value": {
        "main.py": "import a\nprint(getattr(a, 'f')())",
        "a.py": "def f():\n    return 7",
    },
    "a module that is imported by name": {
        "main.py": "import importlib\nprint(importlib.import_module('pkg.' + 'a').f())",
        "pkg/__init__.py": "",
        "pkg/a.py": "def f():\n    return 7",
    },
    "one alias for two libraries": {
        "main.py": "import json as lib\nimport a\nprint(lib.dumps(1), a.f())",
        "a.py": "import math as lib\ndef f():\n    return lib.floor(2.5)",
    },
    "a copy of a value that changes later": {
        "main.py": "from a import n, bump\nbump()\nprint(n)",
        "a.py": "n = 0\ndef bump():\n    global n\n    n += 1",
    },
}


def printed(folder, text=None):
    folder.mkdir(exist_ok=True)
    if text:
        (folder / "main.py").write_text(text)
    done = subprocess.run([sys.executable, "-B", "main.py"], cwd=folder, capture_output=True)
    assert done.returncode == 0, (done.stderr, text)
    return done.stdout


def sources_of(files):
    found = {}
    for path, text in files.items():
        name = path.removesuffix(".py").replace("/", ".")
        package = name.rpartition(".")[0]
        name = MAIN if name == "main" else name.removesuffix(".__init__")
        found[name] = Source(path, text if isinstance(text, bytes) else text.encode(), package)
    return found


def one_script(files, bad=None, good=None):
    return invoked(gather(sources_of(files)).tree, bad or Invocation((), {}, None), good)


@pytest.mark.parametrize("name", PROGRAMS)
def test_it_prints_the_same_alone(name, tmp_path):
    for path, text in PROGRAMS[name].items():
        (tmp_path / "project" / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "project" / path).write_text(text)
    alone = printed(tmp_path / "empty", one_script(PROGRAMS[name]).text)
    assert alone == printed(tmp_path / "project")


@pytest.mark.parametrize(
    "saved",
    [
        b"\xef\xbb\xbfprint('\xc3\xa9')\r\n",
        b"# coding: latin-1\nprint('\xe9')",
        "print('é')\n".encode(),
    ],
)
def test_a_file_is_read_as_python_reads_it(saved):
    assert one_script({"main.py": saved}).text == "print('é')\n"


def test_a_file_that_cannot_be_parsed_is_named():
    with pytest.raises(SyntaxError, match=r"^a\.py: "):
        gather(sources_of({"main.py": "import a", "a.py": "def"}))


def test_the_switch_gives_the_other_cells_arguments_and_variables(tmp_path):
    text = "import os, sys\nprint(sys.argv[1:], os.environ['BISECT_TP'], os.environ.get('ONLY'))"
    bad = Invocation(["--tp=2"], {"BISECT_TP": "2", "ONLY": "x"}, None)
    script = one_script({"main.py": text}, bad, Invocation(["--tp=1"], {"BISECT_TP": "1"}, None))
    whole = with_variables_inside(script).text
    assert printed(tmp_path, whole) == b"['--tp=2'] 2 x\n"
    assert printed(tmp_path, switched_off(whole)) == b"['--tp=1'] 1 None\n"
    assert whole.index("BISECT_TP") < whole.index("import sys")


def test_variables_that_are_set_before_an_import_stay_before_it():
    text = textwrap.dedent("""
        import os
        os.environ["A"] = "1"
        os.environ.setdefault("B", "2")
        import json
    """)
    script = one_script({"main.py": text}, Invocation((), {"B": "3"}, None))
    assert script.launch.environment() == {"A": "1", "B": "3"}
    assert "environ" not in script.text
