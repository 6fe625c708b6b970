"""What the controller asks of the compiler in a run, and the events that the run writes back.

An event is a line of fields with tabs between them. A place is a file, a line and a function.

backend   STAGE                                    the last stage of a `torch.compile` of the job's
frame     NAME HOW                                 Dynamo took it `whole`, or `broken`
raised    NAME TYPE                                Dynamo gave it up with this exception
program   NUMBER FILE KERNELS CHECKS               the process's next that Inductor has generated
step      NAME PARENT FILE LINE FUNCTION           a step that ran, within which pass, and its place
line      NAME FILE LINE FUNCTION CODE             a line of the job's that the step worked on
setting   NAME VALUE CHANGED READER                one that was read, and another value for it
assigned  NAME FILE LINE                           where the job itself sets it
"""

from __future__ import annotations

from typing import Literal, NamedTuple, Union

KIND = "compiler"  # of the processes in a recording

CompilerStage = Literal["eager", "dynamo", "aot_autograd", "decompositions", "inductor"]
# The backend that ends with each stage, in their order
BACKENDS: dict[CompilerStage, str | None] = {
    "eager": None,
    "dynamo": "eager",
    "aot_autograd": "aot_eager",
    "decompositions": "aot_eager_decomp_partition",
    "inductor": "inductor",
}
CUSTOM = "custom"  # in place of a stage: any other backend

# A step's name is one of these, a space, and what it works on.
StepKind = Literal["meta", "codegen", "lowering", "pattern", "pass", "decomposition", "fusion"]
Value = Union[bool, int, float, str, None]


class Intervention(NamedTuple):
    """A probe's variable has it as JSON."""

    stage: CompilerStage | None = None  # the last to run
    without: tuple[str, ...] | None = None  # steps. None: they are not even listed
    forced: tuple[tuple[str, Value], ...] = ()  # what each read of these settings gives
    pasted: str = ""  # Python that follows `import torch`, and overrules the job's own settings
