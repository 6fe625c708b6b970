"""Real failures that no version before them is free of. With `-s` it prints evidence.md's rows."""

import shlex
from pathlib import Path

import pytest

from release import compiler_hooks

SCRIPTS = Path(__file__).with_name("compiler")
# The script, a release that has its bug, the stage, and the step
BUGS = [
    ("counted_positions", "2.10.0", "inductor", "pattern pointless_cumsum_replacement"),
    ("backup_before_decay", "2.10.0", "inductor", "pass remove_noop_ops"),
    ("new_diagonal_gradient", "2.10.0", "inductor", "meta aten.diagonal_scatter.default"),
    ("new_slice_gradient", "2.10.0", "inductor", "meta aten.slice_scatter.default"),
    ("best_of_transposed_sum", "2.10.0", "inductor", "codegen CppTile2DKernel"),
    ("avg_pool_ceil_gradient", "2.11.0", "inductor", "lowering aten.avg_pool2d_backward.default"),
    ("addmm_beta_zero_nan", "2.11.0", "decompositions", "decomposition aten.addmm.default"),
    ("randperm_shuffle_pattern", "2.11.0", "inductor", "pattern randperm_index_pattern"),
    ("uint8_min_idle_lanes", "2.11.0", "inductor", "codegen CppVecKernel"),
    ("aliased_input_view_replay", "2.11.0", "aot_autograd", None),
]


def explained(tool, repro, release):
    run = tool(f"start {shlex.quote(str(repro))} --torch {release}", 0)
    for finding in run["findings"]:
        texts = [each["text"] for each in finding["workarounds"]]
        print(f"\n| {finding['repro']} | {finding['compiler']} | {texts} | {run['seconds']:.0f} |")
    return run["findings"]


@pytest.mark.parametrize(("name", "release", "stage", "step"), BUGS)
def test_a_compiler_bug_gets_its_stage_and_step(tool, name, release, stage, step):
    [finding] = explained(tool, SCRIPTS / f"{name}.py", release)
    compiler = finding["compiler"]
    assert (compiler["stage"], compiler["steps"]) == (stage, [step] if step else [])


@pytest.mark.parametrize(
    ("repro", "mends"),
    [
        ("repro_ep_ac_side_effect", "skip_fwd_side_effects_in_bwd_under_checkpoint = True"),
        ("repro_tp_compile_tangent", "torch==2.14.0"),
        ("repro_ac_recompute_shape", "ac=none"),
        ("repro_sac_cp", "dispatch=patch"),
    ],
)
def test_a_bundled_report_gets_a_workaround(tool, repro, mends):
    findings = explained(tool, repro, "2.11.0")
    assert all(finding["workarounds"] for finding in findings)
    assert any(each["text"].endswith(mends) for each in findings[0]["workarounds"])


@pytest.mark.parametrize("release", ["2.4.1", "2.6.0", "2.11.0", "2.13.0", "2.15.0", "latest"])
def test_every_release_has_its_ways_in(tool, tmp_path, release):
    compiler_hooks.check(tool, tmp_path, release, ["codegen"] if release == "2.4.1" else [])
