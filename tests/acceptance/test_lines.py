"""Real bugs, from two releases to their lines. With `-s` it prints the table in evidence.md."""

import json
import os
import subprocess
import sys

import pytest

from acceptance.bugs import script

# The script, its passing and failing release, its flags, and the first place. None: it is native.
BUGS = [
    ("repro_sac_cp", "2.8.0", "2.9.0", "", "TorchHigherOrderOperatorVariable.call_function"),
    ("scheduler_dropped_group", "2.9.1", "2.10.0", "", "LRScheduler._update_lr"),
    ("checkpoint_keeps_activation", "2.9.1", "2.10.0", "", "AutogradFunctionApply.__call__"),
    ("mesh_unit_flatten", "2.9.1", "2.10.0", "--ranks 1", "DeviceMesh"),
    ("function_same_input_twice", "2.10.0", "2.11.0", "", "AutogradFunctionApplyVariable."),
    ("empty_zip_hang", "2.9.0", "2.8.0", "--timeout 25", "ZipVariable.next_variable"),
    ("dtensor_full_slice", "2.10.0", "2.9.1", "--ranks 2", "torch/distributed/tensor/_ops/"),
    ("gloo_gather_strided", "2.9.0", "2.8.0", "--ranks 2", None),
    ("dtensor_full_slice", "2.8.0", "2.9.0", "--ranks 2", None),
    ("checkpoint_leak", "2.9.0", "2.8.0", "", None),
    ("function_running_total", "2.10.0", "2.11.0", "", "AutogradFunctionApplyVariable."),
    ("export_varargs", "2.8.0", "2.9.0", "", "_unlift_exported_program_lifted_states"),
    ("export_batch_of_one", "2.8.0", "2.9.0", "", "_unlift_exported_program_lifted_states"),
    ("export_inside_op", "2.10.0", "2.11.0", "", "_create_runtime_wrapper"),
    ("walk_parameters", "2.9.1", "2.10.0", "", "NNModuleVariable.call_method"),
    ("plateau_under_compile", "2.10.0", "2.9.1", "", "ReduceLROnPlateau._reduce_lr"),
    ("interleaved_lookup", "2.9.1", "2.10.0", "", "CppKernelProxy.codegen_functions"),
    ("interrupt_during_compile", "2.8.0", "2.9.0", "", "_compile"),
    ("window_mask_build", "2.9.1", "2.10.0", "", "CppVecOverrides.masked"),
]


def repro_of(name):
    return name if name.startswith("repro_") else script(name)


@pytest.mark.parametrize(("name", "good", "bad", "flags", "place"), BUGS)
def test_a_real_bug_gets_its_lines_or_none(name, good, bad, flags, place, tmp_path):
    def start(*more):
        words = ("start", repro_of(name), "--good", good, "--bad", bad, *flags.split(), *more)
        alone = ("--torch-repo", "none", "--nightly-index", "none", "--json")
        command = [sys.executable, "-m", "torchbisect", *words, *alone]
        variables = os.environ | {"TORCHBISECT_HOME": str(tmp_path)}
        done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-4000:]
        return json.loads(done.stdout)

    start("--depth", "commit")  # so that the next run counts only the lines' probes and seconds
    run = start("--reuse")
    finding = run["findings"][0]
    culprit = finding["culprit"] or {"locations": [], "proof": None}
    functions = list(
        dict.fromkeys(each["function"] or each["file"] for each in culprit["locations"])
    )
    answer = functions or (finding["stopped_because"], finding["parting"])
    print(f"\n| {name} | {answer} | {culprit['proof']} | {run['probes']} | {run['seconds']:.0f} |")
    if place is None:
        assert finding["culprit"] is None
    else:
        assert functions[0].startswith(place)
