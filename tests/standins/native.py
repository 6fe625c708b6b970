"""Sources of a torch with a real C extension, and of a plain package. Both build offline."""

from standins.wheels import TORCHRUN

BACKEND = '''\
import os, pathlib, subprocess, sys, sysconfig, zipfile

NAME, VERSION = {name!r}, {version!r}


def compiled():
    """Incremental: an object file is kept for as long as its source is unchanged."""
    objects = []
    pathlib.Path("build").mkdir(exist_ok=True)
    for source in sorted(pathlib.Path("torch/csrc").glob("*.c")):
        objects.append(target := pathlib.Path("build", source.stem + ".o"))
        if not target.exists() or target.stat().st_mtime_ns < source.stat().st_mtime_ns:
            print("compiling", source, flush=True)
            include = "-I" + sysconfig.get_path("include")
            subprocess.run(["cc", "-fPIC", include, "-c", source, "-o", target], check=True)
    subprocess.run(["cc", "-shared", *objects, "-o", "build/_C.so"], check=True)
    return pathlib.Path("build/_C.so").read_bytes()


def build_wheel(folder, config_settings=None, metadata_directory=None):
    sha = subprocess.check_output(["git", "rev-parse", "HEAD"], text=True).strip()
    version = f"{{VERSION}}+git{{sha[:7]}}"
    paths = [p for p in pathlib.Path(NAME).rglob("*") if p.is_file() and "csrc" not in p.parts]
    files = {{str(path): path.read_bytes() for path in paths}}
    if NAME == "torch":
        files["torch/_C.so"] = compiled()
        files["torch/version.py"] = f"__version__ = {{version!r}}\\ngit_version = {{sha!r}}\\n"
    info = f"{{NAME}}-{{version}}.dist-info"
    metadata = f"Metadata-Version: 2.1\\nName: {{NAME}}\\nVersion: {{version}}\\n"
    files[f"{{info}}/METADATA"] = metadata
    files[f"{{info}}/WHEEL"] = "Wheel-Version: 1.0\\nRoot-Is-Purelib: false\\nTag: py3-none-any\\n"
    files[f"{{info}}/RECORD"] = "".join(f"{{path}},,\\n" for path in [*files, f"{{info}}/RECORD"])
    filename = f"{{NAME}}-{{version}}-py3-none-any.whl"
    os.makedirs(folder, exist_ok=True)
    with zipfile.ZipFile(os.path.join(folder, filename), "w") as wheel:
        for path, content in files.items():
            wheel.writestr(path, content)
    return filename


if __name__ == "__main__":
    build_wheel(sys.argv[1])
'''
PYPROJECT = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
MODULE = """\
#include <Python.h>
long kernel(void);
static PyObject *answer(PyObject *self, PyObject *args) { return PyLong_FromLong(kernel()); }
static PyMethodDef methods[] = {{"answer", answer, METH_NOARGS}, {0}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "_C", 0, -1, methods};
PyMODINIT_FUNC PyInit__C(void) { return PyModule_Create(&module); }
"""


def kernel(expression):
    return {"torch/csrc/kernel.c": f"long kernel(void) {{ return {expression}; }}\n"}


def package_sources(name, version="1.0"):
    return {
        "pyproject.toml": PYPROJECT,
        "backend.py": BACKEND.format(name=name, version=version),
        f"{name}/__init__.py": "",
    }


def torch_sources():
    return {
        **package_sources("torch", "2.9.0a0"),
        **kernel("42"),
        "torch/csrc/module.c": MODULE,
        "torch/__init__.py": "from torch.version import __version__\nfrom torch._C import answer\n",
        "torch/distributed/__init__.py": "",
        "torch/distributed/run.py": TORCHRUN,
    }
