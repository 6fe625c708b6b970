"""Notebooks, as the scripts that they become."""

import json
import re
import subprocess
import sys

import pytest

from torchbisect import config
from torchbisect.model.errors import UsageError
from torchbisect.model.options import Selection


def notebook(*sources, **metadata):
    cells = [{"cell_type": "markdown", "metadata": {}, "source": "raise SystemExit(9)"}]
    code = {"cell_type": "code", "metadata": {}, "outputs": [], "execution_count": None}
    cells += [{**code, "source": source.splitlines(keepends=True)} for source in sources]
    return json.dumps({"cells": cells, "metadata": metadata, "nbformat": 4, "nbformat_minor": 2})


@pytest.fixture
def repro_of(tmp_path, monkeypatch):
    def repro_of(text, name="my book.ipynb", encoding="utf-8"):
        (tmp_path / name).write_text(text, encoding)
        return config.plan(config.load(), Selection((name,)), tmp_path / "home")[0].repro

    monkeypatch.chdir(tmp_path)
    return repro_of


def printed(repro):
    return subprocess.check_output([sys.executable, repro.script], text=True).splitlines()


def test_magics_do_what_bears_on_the_result(repro_of, tmp_path):
    (tmp_path / "beside.py").write_text("N = 4")
    repro = repro_of(
        notebook(
            "%matplotlib inline\n%env MODE=fast\n!nvidia-smi | head -3\nlen?",
            "%%writefile helper.py\nM = 5\nprint(__name__)",
            "%%time\nfrom __future__ import annotations\nimport os, beside\n%time rest = 7 % 4",
            'text = """\n%not a magic"""\nmore = (9\n  % 5)\nos.environ["MODE"], rest, more',
            "%run helper.py\nif M:\n    !echo no\ndisplay(text.strip())\nbeside.N;",
            "%%bash\n# what is here\nls -l",
            "%cd /not/there",
            "%%timeit -n 1 n = 2\nn + 1",
        )
    )
    assert printed(repro) == ["('fast', 3, 4)", "__main__", "%not a magic", "3"]
    assert "beside.py" in {name.rpartition("/")[2] for name in repro.inputs.files}


def test_files_are_written_when_their_cell_runs(repro_of, tmp_path):
    (tmp_path / "step.py").write_text("print('the neighbour')")
    repro = repro_of(
        notebook(
            "!python step.py",
            "%%writefile step.py\nprint('first')",
            "%%capture\n%%file -a step.py\nprint('appended')",
            "!python step.py",
            "%%writefile step.py\nprint('again', n)",
            "n = 3\n%run -i step.py\n!mkdir -p lib",
            "%%writefile lib/sizes.py\nWIDTH = 8",
            "%%writefile notes.txt\né",
            "from lib.sizes import WIDTH\nWIDTH, open('notes.txt', 'rb').read()",
            "%%python\nprint('WIDTH' in globals())",
        )
    )
    assert not (tmp_path / "lib").exists()
    assert printed(repro) == [
        *("the neighbour", "first", "appended", "again 3"),
        *(r"(8, b'\xc3\xa9\n')", "False"),
    ]
    assert not (repro.script.parent / "lib").exists()


@pytest.mark.parametrize(
    ("cell", "named"),
    [
        ("%%cython\nassert False", "%%cython"),
        ("%%time\n%%px\nassert False", "%%px"),
        ("%%capture out\nf()", "%%capture out"),
        ("%%script ruby\nexit 1", "%%script ruby"),
        ("%%writefile {name}.py\nf()", "%%writefile {name}.py"),
        ("%%bash\nls\nsed -i s/2/3/ job.py", "!sed -i"),
        ("%lprun -f f f()", "%lprun"),
        ("%load_ext cudf.pandas", "%load_ext cudf.pandas"),
        ("%env SEED=$seed", "%env SEED=$seed"),
        ("%conda install mkl", "%conda"),
        ("if a:\n    !rm weights.pt", "!rm weights.pt"),
        ("!echo 'N = 3' >> job.py", "!echo"),
        ("!ls $(make all)", "!ls"),
        ("!pip install -r needs.txt", "!pip install -r"),
        ("!pip install git+https://example.org/a.git", "git+https"),
        ("!pip install a && time python -m b", "python -m b"),
        ("names = !ls", "!ls"),
    ],
)
def test_a_magic_that_might_matter_is_never_dropped(repro_of, cell, named):
    with pytest.raises(UsageError, match=f"code cell 2 has .*{re.escape(named)}"):
        repro_of(notebook("a = 1", cell))


def test_autoreload_is_refused_only_if_it_has_something_to_reload(repro_of):
    cells = ("%load_ext autoreload\n%autoreload 2", "%%writefile m.py\nN = 1", "import m\nm.N")
    assert printed(repro_of(notebook(*cells))) == ["1"]
    with pytest.raises(UsageError, match="code cell 1 has '%autoreload'"):
        repro_of(notebook(*cells, "%%writefile m.py\nN = 2"))


def test_pip_lines_become_requirements_that_leave_torch_alone(repro_of):
    repro = repro_of(
        notebook(
            "!pip install -qU torch==2.4 torchvision==0.19 'einops>=0.7' \\\n  --index-url http://x",
            "%pip install timm>=1.0 triton==3 > /dev/null\nprint()",
            "pip install scipy",
        )
    )
    assert [(r.spec, r.follows_torch) for r in repro.requires] == [
        ("torchvision", True),
        ("einops>=0.7", False),
        ("timm>=1.0", False),
        ("scipy", False),
    ]


@pytest.mark.parametrize(("name", "encoding"), [("a.ipynb", "utf-16"), ("a.py", "utf-8")])
def test_a_notebook_is_known_by_its_content(repro_of, name, encoding):
    assert printed(repro_of(notebook("'é'"), name, encoding)) == ["'é'"]


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("a.ipynb", notebook("print(1)")[:-9], "no notebook that Jupyter could open"),
        ("a.ipynb", "[]", "no notebook"),
        ("a.ipynb", notebook("%matplotlib inline"), "no Python to run"),
        ("a.ipynb", notebook("x <- 1", kernelspec={"language": "R"}), "for 'R'"),
        ("a.ipynb", notebook("a = 1", "\nb = = 2"), "code cell 2, line 2"),
        ("a.ipynb", notebook("a = 1", "!torchrun --nproc-per-node 2 a.py"), "give that line after"),
        ("a.ipynb", notebook("await f()"), "code cell 1, line 1: 'await'"),
        ("data.json", '{"lr": 3, "layers": [1, 2]}', "is not a program"),
        ("a.csv", "1,2\n3,4\n", "is not a program"),
        ("model.pt", "PK\0\0\3", "is not a program"),
        (
            "job.log",
            'Traceback:\n  File "a.py", line 1\n    import torch\nOSError: x',
            "bisect triage",
        ),
        ("issue.html", "<!DOCTYPE html>", "is a web page"),
    ],
)
def test_what_cannot_run_is_refused(repro_of, name, text, said):
    with pytest.raises(UsageError, match=said):
        repro_of(text, name)


def test_python_under_another_name_is_still_a_script(repro_of):
    assert repro_of("import sys\nprint(1)", "repro.txt").origin is None


def test_an_exit_ends_a_script_that_a_cell_runs_and_never_passes_for_the_notebooks_end(site):
    site.release("2.8.0")
    site.write("prepare.py", "raise SystemExit(0)")
    site.write("goes_on.ipynb", notebook("%run prepare.py", "{}['reached']"))
    site.write("quits.ipynb", notebook("import sys; sys.exit()", "print('never')"))
    site.write(
        "matrix.yaml", "repros: {a: {script: goes_on.ipynb, files: prepare.py}, b: quits.ipynb}"
    )
    said = [result["signature"]["message"] for result in site.json("run", code=1)["results"]]
    assert "reached" in said[0] and "later cells never ran" in said[1]
