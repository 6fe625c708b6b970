"""YAML as people type and save it, and what is said when it is wrong."""

import json
from pathlib import Path

import jsonschema
import pytest
import yaml

from torchbisect import config, scaffold
from torchbisect.config import limits
from torchbisect.model.options import Selection
from torchbisect.model.plans import Known, Metric, Parity, Requirement
from torchbisect_workers.types import OUT_MARK

ROOT = Path(__file__).parents[2]
FULL = r"""# café
torch: [2.8.0, 2.10, latest]
python: 3.10
timeout: 2m
repros:
  small:
    script: a.py
    axes: {cp: [1, 2], flag: [on, off, null, 010, 1e3], ac: none}
    exclude: {cp: 1, flag: [off, null]}
    good: 2.10
  llama:
    project: {path: ., install: none}
    command: python a.py --tp {tp} {compile} --dump {out}
    setup: python a.py
    env: {NGPU: "{world_size}", DEBUG: 1}
    pass_env: HF_TOKEN
    as_of: 2026-03-15
    requires:
      - Tyro
      - {name: torchvision, follow: torch}
    axes:
      tp: [1, 2]
      compile: {none: "", inductor: --compile.enable}
    metrics:
      loss: {regex: 'loss:\s+(\S+)', compare: exact}
      memory:
    parity: {metric: loss, baseline: {tp: 1, compile: none}, rtol: 1.0e-3}
    known:
      - {cell: {compile: inductor}, torch: 2.6..2.13, match: "tensor subclass", why: upstream}
  checkpoint:
    files: [a.py]
    cases:
      save_then_load: {ranks: 2, command: ["python a.py --save {out}", "python a.py --load {out}"]}
"""


def summary(plans):
    jobs = [(j.cell, j.commands, j.env, j.ranks, j.timeout) for p in plans for j in p.jobs]
    return jobs, [(p.repro.known, p.repro.metrics, p.repro.inputs.digest) for p in plans]


def test_every_key_of_a_full_config_reaches_the_plan(folder):
    small, llama, checkpoint = folder.plans(FULL)
    assert config.load(None).torch == ("2.8.0", "2.10", "latest")
    assert small.repro.axes["flag"] == ("on", "off", "null", "010", "1e3")
    assert (len(small.jobs), small.repro.good, small.repro.target.python) == (8, "2.10", "3.10")
    job, repro = llama.jobs[-1], llama.repro
    assert job.commands == (
        ("python", "a.py", "--tp", "2", "--compile.enable", "--dump", OUT_MARK),
    )
    assert job.env == {"NGPU": "2", "DEBUG": "1", "BISECT_TP": "2", "BISECT_COMPILE": "inductor"}
    assert (job.ranks, job.timeout, job.baseline) == (2, 120, llama.jobs[0])
    assert repro.requires == (
        Requirement("tyro", "Tyro"),
        Requirement("torchvision", "torchvision", follows_torch=True),
    )
    assert repro.metrics == (Metric("loss", r"loss:\s+(\S+)", "exact"), Metric("memory"))
    assert repro.parity == (Parity("loss", 1e-3),)
    assert repro.known == (
        Known({"compile": ("inductor",)}, "2.6..2.13", "tensor subclass", "upstream"),
    )
    assert (repro.as_of, repro.pass_env) == ("2026-03-15", ("HF_TOKEN",))
    assert repro.setup == (("python", "a.py"),)
    [case] = checkpoint.jobs
    assert (case.cell, case.ranks, len(case.commands)) == ({"case": "save_then_load"}, 2, 2)


@pytest.mark.parametrize(
    "saved",
    [
        FULL.encode("utf-8-sig"),
        FULL.replace("\n", "\r\n").encode(),
        FULL.replace("\n", "\r").encode(),
        FULL.replace("\n", "\r\n").encode("utf-16"),
        f"\ufeff{FULL}".encode("utf-16-be"),
        FULL.encode("utf-32"),
        FULL.encode("cp1252"),
        FULL.replace("\n", " \t\n").encode(),
        FULL.replace(" ", "\xa0").encode(),
        f"---\n{FULL}\t\n---\n".encode(),
    ],
    ids=range(10),
)
def test_each_way_of_saving_gives_the_same_plan(folder, saved):
    assert summary(folder.plans(saved)) == summary(folder.plans(FULL))


def test_anchors_and_merge_keys(folder):
    first, second = folder.plans("""
        x-base: &base {script: a.py, timeout: 5, axes: {n: &sizes [1, 2]}}
        x-slow: &slow {timeout: 50, ranks: 3}
        repros:
          first: {<<: [*base, *slow]}
          second: {timeout: 7, <<: *base, axes: {m: *sizes}}
    """)
    assert [(job.timeout, job.ranks) for job in first.jobs] == [(5, 3)] * 2
    assert [(job.timeout, job.cell) for job in second.jobs] == [(7, {"m": "1"}), (7, {"m": "2"})]


@pytest.mark.parametrize(
    ("repro", "line", "said"),
    [
        ("script: a.py\ntimeuot: 3", 4, "unknown key 'timeuot'. Did you mean 'timeout'?"),
        ("cmd: x", 3, "Did you mean 'command'?"),
        ("script: a.py\ntorch: 2.8", 4, "belongs at the top level"),
        ("script: a.py\nranks: 1\nranks: 2", 5, "duplicate key 'ranks', first given on line 4"),
        ("script: aa.py", 3, "aa.py does not exist. Did you mean a.py?"),
        ("script: a.py --fast", 3, "`args`"),
        ("timeout: 4", 2, "needs a `script` or a `command`"),
        ("script: a.py\ncommand: x", 2, "both"),
        ("script: a.py\naxes:\n  tp:\n    - 1\n    - 0", 7, "the degree tp: '0'"),
        ("script: a.py\naxes:\n  tp: []", 5, "no values"),
        ("script: a.py\naxes:\n  size:", 5, "a value is missing"),
        ("script: a.py\naxes:\n  - tp: [1]", 4, "expected a mapping, found a list"),
        ("script: a.py\naxes: {dp: 1, dp_shard: 2}", 4, "same axis"),
        ("script: a.py\naxes: {a-b: 1, A_b: 2}", 4, "same axis"),
        ("script: a.py\naxes: {out: 1}", 4, "cannot be called 'out'"),
        ("script: a.py\naxes: {tp:1}", 4, "space after each colon"),
        ("command: x {sise}\naxes: {size: 1}", 3, "placeholder {sise}. Did you mean 'size'?"),
        ("command: x {a}\naxes:\n  a: 1\n  b: 2", 6, "never uses the axis 'b'"),
        ("command: x {world_size}\naxes: {dp: 1, tp: 2}", 4, "never uses the axis 'tp'"),
        ("command: x\nenv:\n  N: {world_size}", 5, "Quote text that starts with {"),
        ("command: x && y", 3, "no shell runs a command"),
        ("command: x > log", 3, "no shell runs a command"),
        ("command: x 'y", 3, "unclosed quote"),
        ("command: [python, a.py]", 3, "not a whole command"),
        ("command: ./run.sh", 3, "does not exist in the working folder"),
        ("command: python b.py", 3, "does not exist in the working folder"),
        ("command: ./a.py", 3, "chmod +x"),
        ("command: x {c}\naxes:\n  c: {q: --name it's}", 5, "unclosed quote"),
        ("command: x\nsetup: y {out}", 4, "once per environment"),
        ("command: x\nfiles:\n  - a.py\n  - gone/", 6, "does not exist"),
        ("command: x\nproject: {install: editable}", 4, "no pyproject.toml"),
        ("command: x\nproject: {install: editible}", 4, "Did you mean 'editable'?"),
        ("script: a.py\nknown:\n  - why: x\n    match: 'a('", 6, "not a valid regex"),
        ('script: a.py\nreports: "\\d+"', 4, "single quotes"),
        ("script: a.py\nmetrics: {loss: {regex: loss}}", 4, "has no group"),
        ("script: a.py\nparity: {metric: loss}", 4, "baseline: this key is missing"),
        ("script: a.py\naxes: {ac: [full]}\nexclude: {acc: full}", 5, "Did you mean 'ac'?"),
        ("script: a.py\naxes: {ac: [selective]}\nexclude: {ac: selectve}", 5, "'selective'?"),
        ("script: a.py\naxes: {a: [1, 2], b: [1, 2]}\ninclude: {a: 3}", 5, "Give b too"),
        ("script: a.py\naxes: {a: 1}\nexclude: {a: 1}", 5, "drops every cell"),
        ("script: a.py\nas_of: 15/03/2026", 4, "YYYY-MM-DD"),
        ("script: a.py\ntimeout: -1", 4, "no time above 0"),
        ("script: a.py\ndevice: gpu", 4, "Did you mean 'cuda'?"),
        ("script: a.py\nvariant: ../cpu", 4, "no wheel variant"),
        ("script: a.py\nrequires:\n  - a\n  - --index-url x", 6, "no requirement"),
        ("script: a.py\nrequires: torch==2.8", 4, "torch cannot be pinned"),
        ("script: a.py\n\tranks: 2", 4, "not tabs"),
        ("script: a.py\nfiles: [a.py\nranks: 2", 5, "bracket or quote of line 4"),
        ("script: a.py\nfiles: *other", 4, "no finished anchor"),
        ("script: &me [*me]", 3, "no finished anchor"),
        ("script: !!python/name:os.getcwd ''", 3, "is not supported"),
        ('command: "x \\0"', 3, "NUL"),
    ],
)
def test_an_error_names_the_line_the_cause_and_the_fix(folder, repro, line, said):
    message = folder.refusal(repro)
    assert message.startswith(f"matrix.yaml:{line}: ")
    assert said in message


def laughs(first, merge):
    def level(n):
        uses = ", ".join([f"*a{n - 1}"] * 9)
        return f"x-{n}: &a{n} " + (f"{{<<: [{uses}]}}" if merge else f"[{uses}]")

    return "\n".join([f"x-0: &a0 {first}", *map(level, range(1, 30))])


def axes(count, size):
    body = {"script": "a.py", "axes": {f"a{n}": list(range(size)) for n in range(count)}}
    return json.dumps({"repros": {"r": body}})


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "has no repros"),
        ("- a\n", "expected a mapping"),
        ("a: 1\n---\nb: 2\n", "second YAML document"),
        (b"\x89PNG\r\n\x1a\n\0\0", "control character"),
        ("#" * (limits.BYTES + 1), "larger than the limit"),
        ("a: " + "[" * 400_000, "nested deeper"),
        (laughs("[x]", merge=False), "aliases expanded"),
        (laughs("{k: v}", merge=True), "aliases expanded"),
        (f"a: &a {'x' * 500_000}\nb: [{'*a, ' * 30}]", "aliases expanded"),
        (axes(40, 10), "--sample pairwise"),
        (axes(65, 1), "limit of 64"),
    ],
    ids=range(11),
)
def test_a_file_that_is_no_config_or_beyond_a_limit_is_refused(folder, text, said):
    assert said in folder.refusal(text, whole=True)


def test_the_committed_schema_is_current():
    committed = (ROOT / "docs/matrix.schema.json").read_text()
    assert committed == scaffold.schema_text(), "copy the one that `bisect init` writes"


def as_editors_read(text):
    return json.loads(json.dumps(yaml.safe_load(text), default=str))


def test_the_schema_accepts_real_configs_and_refuses_slips():
    schema = config.json_schema()
    jsonschema.Draft202012Validator.check_schema(schema)
    validator = jsonschema.Draft202012Validator(schema)
    files = [ROOT / "matrix.yaml", *ROOT.glob("examples/**/matrix.yaml")]
    short = (
        "torch: 2.9\nx-a: 1\nrepros: {a: a.py, b: {command: x, project: ., metrics: [m], known:}}"
    )
    for text in (FULL, short, *(file.read_text() for file in files)):
        validator.validate(as_editors_read(text))
    for slip in ("timeuot: 3", "ranks: 0", "axes: {tp: []}", "known: {celll: {}}", "sample: some"):
        assert not validator.is_valid(as_editors_read(f"repros: {{r: {{script: a.py, {slip}}}}}"))


@pytest.mark.parametrize("name", ["torchrun", "shell", "pytest", "deepspeed"])
def test_each_recipe_plans_and_is_quoted_as_it_is(name):
    loaded = config.load(ROOT / "examples" / name)
    [plan] = config.plan(loaded, Selection())
    assert len(plan.jobs) > 1
    page = (ROOT / "docs/guides/recipes.md").read_text()
    assert loaded.path.read_text().partition("repros:")[2] in page


def test_every_key_is_documented():
    schema, text = config.json_schema(), (ROOT / "docs/reference/config.md").read_text()
    keys = {key for part in (schema, *schema["$defs"].values()) for key in part["properties"]}
    assert [key for key in keys if f"`{key}`" not in text and f"{key}: " not in text] == []


@pytest.mark.parametrize(
    ("top", "own", "expected"),
    [("", "", False), ("true", "", True), ("", "true", True), ("true", "false", False)],
)
def test_a_repros_own_reuse_wins(folder, top, own, expected):
    [plan] = folder.plans(f"reuse: {top}\nrepros:\n  r:\n    script: a.py\n    reuse: {own}\n")
    assert plan.repro.reuse is expected
