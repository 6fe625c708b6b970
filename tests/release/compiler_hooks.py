"""Checks the ways into a real release's compiler, on a job that has no bug."""

import json

from torchbisect.compiler.activity import activity_of
from torchbisect.compiler.candidates import kind_of
from torchbisect.lines.recordings import of_compiler
from torchbisect_workers.inside.compiler.protocol import BACKENDS, Intervention
from torchbisect_workers.inside.compiler_hook import INTERVENTION

JOB = """\
import os, torch

def loss(x):
    ramp = torch.full((2, 64), 1.0, device=x.device).cumsum(1)
    return (torch.nn.functional.silu(x) * ramp).sum()

x = torch.linspace(-1, 1, 128, device=os.environ["BISECT_DEVICE"]).reshape(2, 64).requires_grad_()
got, want = (torch.autograd.grad(f(x), x) for f in (torch.compile(loss), loss))
torch.testing.assert_close(got, want)
"""
KINDS = {"meta", "decomposition", "pass", "pattern", "lowering", "fusion", "codegen"}


def check(run, folder, release, lacks=()):
    """`run(words, code)` gives a command's JSON. The release `lacks` those kinds of step."""

    def activities(asked):
        texts = {name: json.dumps(each._asdict()) for name, each in asked.items()}
        cases = {name: {"env": {INTERVENTION: text}} for name, text in texts.items()}
        config = {"repros": {"job": {"script": "job.py", "cases": cases}}}
        (folder / "matrix.yaml").write_text(json.dumps(config))
        results = run(f"run --torch {release}", 0)["results"]
        return {r["cell"]["case"]: activity_of(of_compiler(r["log"])) for r in results}

    (folder / "job.py").write_text(JOB)
    stages = activities({stage: Intervention(stage, ()) for stage in BACKENDS})
    assert [bool(each.compiled) for each in stages.values()] == [False, True, True, True, True]
    assert [bool(each.programs) for each in stages.values()] == [False, False, False, False, True]
    whole = stages["inductor"]
    assert set(map(kind_of, whole.places)) == KINDS.difference(lacks)
    assert "torch._inductor.config.pattern_matcher" in whole.readers
    assert whole.step("decomposition aten.silu.default").place.file.startswith("torch/_")
    pattern = whole.step("pattern pointless_cumsum_replacement")
    assert [(frame.file, frame.line) for frame in pattern.frames] == [("job.py", 4)]

    chosen = {kind: [s for s in whole.places if kind_of(s) == kind] for kind in KINDS - {*lacks}}
    chosen |= {
        "pass": ["pass remove_noop_ops"],
        "decomposition": ["decomposition aten.silu.default"],
    }
    without = activities({kind: Intervention(without=names) for kind, names in chosen.items()})
    kernels = {
        name: sum(p.kernels for p in each.programs.values()) for name, each in without.items()
    }
    assert kernels["lowering"] < kernels["meta"]
    assert "fusion aten.cumsum.default" in without["pattern"].places.keys() - whole.places.keys()
    assert (
        "fusion aten.silu.default" in without["decomposition"].places.keys() - whole.places.keys()
    )
