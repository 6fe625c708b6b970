"""What a probe is seen to depend on, and the files that it takes from other probes."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from standins.index import Index
from torchbisect_workers.inputs import Surroundings

HEAD = "import glob, os, pathlib, shutil, subprocess, sys, time, torch\n"
CHILD = "open('conf/a.yaml').read()"


def holds(node, **variables):
    around = Surroundings(node.root, {"PATH": os.environ["PATH"], "APP_SIZE": "1", **variables})
    return node.end.observed is not None and around.holds(node.end.observed)


def put(node, name, text="1"):
    (node.root / name).parent.mkdir(parents=True, exist_ok=True)
    (node.root / name).write_text(text)


def passes(node, body, **options):
    verdict = node.run(HEAD + body, shell={"APP_SIZE": "1"}, **options)
    assert verdict.status == "pass", node.log()
    return node.end


@pytest.mark.parametrize(
    ("body", "edited"),
    [
        ("pathlib.Path('conf/a.yaml').read_text()", "conf/a.yaml"),
        ("os.chdir('conf'); os.close(os.open(b'a.yaml', os.O_RDONLY))", "conf/a.yaml"),
        ("import tempfile; tempfile.TemporaryFile(dir='.'); " + CHILD, "conf/a.yaml"),
        ("import ctypes; ctypes.CDLL(None).fopen(b'conf/a.yaml', b'r')", "conf/a.yaml"),
        ("open('../outside.txt').read()", "../outside.txt"),
        ("pathlib.Path('override.yaml').exists()", "override.yaml"),
        ("glob.glob('conf/*.yaml')", "conf/b.yaml"),
        ("__import__('conf.mod' + 'el')", "conf/model.py"),
        ("try: import plugin\nexcept ImportError: pass", "plugin.py"),
        ("import json", "json.py"),
        (f"subprocess.run([sys.executable, '-I', '-c', {CHILD!r}], check=True)", "conf/a.yaml"),
        ("open('caf\\udce9\\n', 'rb').read()", "caf\udce9\n"),
    ],
)
def test_an_edit_of_what_it_used_is_seen_and_no_other(node, body, edited):
    for name in ("conf/a.yaml", "conf/model.py", "../outside.txt", "caf\udce9\n"):
        put(node, name)
    passes(node, body, warm=True)
    put(node, "report.md"), put(node, "unrelated.py")
    assert holds(node, EDITOR="ed")
    put(node, edited, "2")
    assert not holds(node)


def test_a_module_that_loads_from_its_bytecode_still_counts(node):
    put(node, "helper.py")
    for _ in range(2):
        passes(node, "import helper")
    assert any((node.root / "__pycache__").iterdir()) and holds(node)
    put(node, "helper.py", "22")
    assert not holds(node)


@pytest.mark.parametrize(
    ("body", "changed"),
    [
        ("os.getenv('APP_' + 'SIZE')", "APP_SIZE"),
        ("'app_' + 'debug' in os.environ", "app_debug"),
        ("os.environb.get(b'APP_SIZE')", "APP_SIZE"),
        ("[name for name in os.environ if name.startswith('APP_')]", "APP_NEW"),
        ("import torch._dynamo", "DYNAMO_LEVEL"),
    ],
)
def test_a_variable_that_it_read_is_seen(node, is_warm, body, changed):
    passes(node, body, warm=is_warm)
    assert holds(node, SSH_TTY="/dev/pts/9") and not holds(node, **{changed: "2"})


def test_a_commands_pythons_and_the_files_that_it_names_are_seen(node):
    put(node, "conf/a.yaml"), put(node, "run.sh", 'PYTHONPATH=. python -c "import lib" < in.txt')
    put(node, "lib.py", CHILD), put(node, "in.txt")
    for edited in ("conf/a.yaml", "run.sh", "in.txt"):
        assert node.run(commands=[("sh", "run.sh")]).status == "pass" and holds(node)
        put(node, edited, (node.root / edited).read_text() + " ")
        assert not holds(node)


@pytest.mark.parametrize(
    "body",
    [
        "os.system('true')",
        "subprocess.run(['true'])",
        "subprocess.run([sys.executable, '-c', ''], env={})",
        "for n in range(3000): os.path.exists(f'shard{n}')",
    ],
)
def test_inputs_that_cannot_be_known_are_said_to_be_so(node, body):
    assert passes(node, body).observed is None


def test_watching_leaves_the_standard_library_as_it_was(node, is_warm):
    body = """
import multiprocessing, tempfile
assert multiprocessing.get_context("fork").Pool(1).apply(os.stat, ["."])
assert os.stat in os.supports_dir_fd and shutil.rmtree.avoids_symlink_attacks
with tempfile.TemporaryDirectory() as folder:
    shutil.copy2(__file__, folder)
os.environ["A"] = "é"
assert dict(os.environ)["A"] == "é" == os.environb[b"A"].decode()
os.stat("absent")
"""
    (signature,) = node.run(HEAD + body, warm=is_warm, shell={"APP_SIZE": "1"}).signatures
    assert (signature.type, signature.frames[-1].file) == ("FileNotFoundError", "repro.py")
    assert holds(node)


# Native code and other programs write unseen, as `torch.save` does.
UNSEEN = "os.system('echo 1 > {}')"


@pytest.mark.parametrize(
    ("body", "name"),
    [
        ("if not os.path.exists('done'): open('done', 'w').close()", "done"),
        (f"try: open('last.pt').read()\nexcept OSError: {UNSEEN.format('last.pt')}", "last.pt"),
        (f"if not glob.glob('*.ckpt'): {UNSEEN.format('1.ckpt')}", "1.ckpt"),
        (
            f"os.makedirs('o', exist_ok=True)\nif not os.listdir('o'): {UNSEEN.format('o/1')}",
            "o/1",
        ),
        ("if 'done' not in os.listdir(): open('done', 'w').close()", "done"),
        ("resumed = os.path.exists('done')\nopen('done', 'w').write('1')", "done"),
        ("if not os.path.isdir('ckpt'):\n    print('training')\n    os.mkdir('ckpt')", "ckpt"),
        ("os.makedirs('run')", "run"),
        ("open('losses', 'a').write('1'); open('losses').read()", "losses"),
    ],
)
def test_a_file_of_an_earlier_probe_is_named_and_kept(node, body, name):
    assert passes(node, body).leftover is None
    node.session = os.urandom(6).hex()  # as in a later command
    node.run(HEAD + body)
    leftover = node.end.leftover
    assert (leftover.path, leftover.racing, (node.root / name).exists()) == (name, False, True)


@pytest.mark.parametrize(
    "body",
    [
        "open('model.pt', 'w').write('1'); open('model.pt').read()",
        f"{UNSEEN.format('model.pt')}; open('model.pt').read()",
        "open('train.log', 'a').write('step'); os.path.getsize('train.log')",
        "if os.path.exists('out'): shutil.rmtree('out')\nos.mkdir('out'); open('out/a', 'w')",
        "if os.path.exists('a.txt'): os.remove('a.txt')\nopen('a.txt', 'w').write('1')",
        "if not os.path.exists('out'):\n    os.makedirs('out')\nopen('out/a', 'w').write('1')",
        "new = not os.path.exists('a.csv')\nopen('a.csv', 'a').write('header' * new + '1')",
        "pathlib.Path('a.json').resolve().write_text('1'); shutil.copy2(__file__, 'saved.py')",
        "glob.glob('*.yaml'); open('a.log', 'w').write('1')",
        "os.makedirs('.cache', exist_ok=True); open('.cache/x', 'a+').read()",
    ],
)
def test_output_that_no_later_probe_uses_is_fine(node, body):
    assert [passes(node, body).leftover for _ in range(2)] == [None, None]


def test_a_download_is_fine(node):
    with Index() as index:
        body = f"""
import urllib.request
if not os.path.exists("data.html"):
    try: text = urllib.request.urlopen({index.url!r}).read()
    except OSError: text = b"refused"
    open("data.html", "wb").write(text)
open("data.html").read()
"""
        assert [passes(node, body).leftover for _ in range(2)] == [None, None]


def test_a_leftover_that_the_user_then_edits_is_their_input(node):
    body = "if not os.path.exists('vocab'): open('vocab', 'w').close()"
    passes(node, body)
    put(node, "vocab", "mine")
    node.session = os.urandom(6).hex()
    assert passes(node, body).leftover is None


def test_an_input_that_changes_between_two_probes_of_a_command_is_named(node):
    put(node, "conf/a.yaml")
    assert passes(node, CHILD).leftover is None
    put(node, "conf/a.yaml", "2")
    assert passes(node, CHILD).leftover.path == "conf/a.yaml"


@pytest.mark.parametrize("then", ["open('model.pt').read()", "os.remove('model.pt')"])
def test_probes_that_use_one_file_at_once_are_racing(node, then):
    body = """
open("model.pt", "w").write("1")
open(f"../ready{os.getpid()}", "w").close()
while len(glob.glob("../ready*")) < 2: time.sleep(0.01)
"""
    launches = [node.launch(HEAD + body + then) for _ in range(2)]
    with ThreadPoolExecutor(2) as pool:
        ends = list(pool.map(lambda launch: launch.run(), launches))
    spoiled = [end for end in ends if "read" in then or end.ranks[0].code]
    assert {(end.leftover.path, end.leftover.racing) for end in spoiled} == {("model.pt", True)}
