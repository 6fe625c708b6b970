"""The stages, steps and settings to try, in groups, and the likeliest first."""

from collections.abc import Collection, Sequence

from torchbisect.compiler.activity import Activity, Setting
from torchbisect.model.records import Signature
from torchbisect_workers.inside.compiler.protocol import BACKENDS, CUSTOM, CompilerStage

# A cache would answer a trial with what another had compiled, if the job names its folder.
UNCACHED = (
    Setting("torch._inductor.config.fx_graph_cache", False),
    Setting("torch._functorch.config.enable_autograd_cache", False),
)
# About one setting in ten breaks a run, and a group that has one tells nothing.
FIRST_GROUPS, GROUP = (1, 3, 4), 8


def stages_before(run: Activity) -> tuple[list[CompilerStage], str]:
    """The stages at which the job's compiles can be ended early, and the one that they reach."""
    stages = list(BACKENDS)
    last = max((stage for stage in stages if stage in run.backends), key=stages.index, default=None)
    if CUSTOM in run.backends and last in (None, "dynamo"):
        return ["eager", "dynamo"], CUSTOM
    return (stages[: stages.index(last)], last) if last else ([], "eager")


def kind_of(step: str) -> str:
    return step.partition(" ")[0]


def step_groups(run: Activity) -> list[list[str]]:
    """The latest first: if the job passes without a late step, all before it were right.

    A meta function goes ahead of them, since leaving it out changes nothing unless it is wrong.
    """
    names = [name for name in reversed(run.places) if name not in run.parents]
    kinds = (["meta"], ["codegen"], ["lowering"], ["pattern", "pass"], ["decomposition"])
    return [[name for name in names if kind_of(name) in some] for some in kinds]


def outer_passes(run: Activity) -> list[str]:
    """Those that run other steps, each before any that it is within."""
    return [name for name in run.places if name in run.parents]


def fusions(run: Activity) -> list[str]:
    return [name for name in reversed(run.places) if kind_of(name) == "fusion"]


def fusions_like(steps: Sequence[str], run: Activity) -> list[str]:
    """What to keep from fusing, to change the kernels as much as leaving out these steps can."""
    if all(kind_of(step) in ("meta", "codegen") for step in steps):
        return []
    if all(kind_of(step) == "lowering" for step in steps):
        return [f"fusion {step.partition(' ')[2]}" for step in steps]
    return fusions(run)


def setting_groups(
    run: Activity, failure: Sequence[Signature], files: Collection[str]
) -> list[list[Setting]]:
    """`files` are those of torch in which the failure is known to begin."""
    said = " ".join(each.message for each in failure)
    framed = {frame.file for each in failure for frame in each.frames}
    uncached = {setting.name for setting in UNCACHED}

    def likelihood(setting: Setting) -> tuple[bool, ...]:
        is_named = setting.name.rpartition(".")[2] in said
        is_jobs = setting.is_default and setting.name in run.assigned
        readers, turns_off = run.readers[setting.name], setting.value is False
        near = not readers.isdisjoint(files), not readers.isdisjoint(framed)
        return is_named, is_jobs, *near, turns_off

    latest_first = [each for each in reversed(run.settings.values()) if each.name not in uncached]
    left = sorted(latest_first, key=likelihood, reverse=True)
    groups: list[list[Setting]] = []
    while left:
        size = FIRST_GROUPS[len(groups)] if len(groups) < len(FIRST_GROUPS) else GROUP
        group: dict[str, Setting] = {}
        for setting in left:  # a group gives each setting one value
            if len(group) < size:
                group.setdefault(setting.name, setting)
        groups.append(list(group.values()))
        left = [setting for setting in left if setting not in groups[-1]]
    return groups


def spellings(settings: Sequence[Setting]) -> list[str]:
    """The line that sets them. The second form is for a module that `import torch` leaves out."""
    line = "; ".join(f"{each.name} = {each.value!r}" for each in settings)
    modules = (each.name[: each.name.rfind("config.") + len("config")] for each in settings)
    return [line, f"import {', '.join(dict.fromkeys(modules))}; {line}"]
