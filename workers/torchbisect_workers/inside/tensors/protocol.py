"""What the controller asks of the tensor recorder, and what that writes. It needs no torch.

A tensor is read as a matrix, whose columns are its last dimension. Its fingerprint is that matrix's
Fourier transform at a few fixed frequencies. This is linear, so the shards' fingerprints add up to
the whole tensor's. And a shard's offset only turns each value by a known angle, so the controller
can try a shard in any place without the job's help.
"""

from __future__ import annotations

import cmath
import math
import random
from typing import Any, Literal, NamedTuple, TypedDict

VARIABLE = "BISECT__TENSORS"  # a `Watch`, as a JSON object
SUFFIX = ".tensors"  # of each process's file, which has one `Record` on each line

WIDTH = 16  # complex numbers, which give a distance to within about an eighth
_dice = random.Random(0)
ROW_FREQUENCIES = tuple(math.tau * _dice.random() for _ in range(WIDTH))
COLUMN_FREQUENCIES = tuple(math.tau * _dice.random() for _ in range(WIDTH))


def turns(row: int, column: int) -> list[complex]:
    """The factors by which a fingerprint changes when its matrix is moved to this offset."""
    pairs = zip(ROW_FREQUENCIES, COLUMN_FREQUENCIES)
    return [cmath.rect(1, down * row + across * column) for down, across in pairs]


class Watch(NamedTuple):
    steps: int = 0  # after which the job is stopped; 0 lets it end
    fingerprints: bool = True  # else it only fixes the seeds and counts the steps
    seeds_by_rank: bool = False  # else ranks that set no seed all get the same
    nudge: float = 0.0  # the share by which each starting weight is moved, at most
    nudge_seed: int = 0
    operators: str | None = None  # whose operators are recorded in the last step; "" is all
    compiler: Literal["on", "split", "off"] = "on"  # split: its graphs break at each module


Kind = Literal[
    "start",  # a parameter, before its first use
    "input",
    "output",
    "saved",  # by a checkpoint, for the backward
    "loss",  # what `backward` is called on
    "gradient",  # when a backward ends
    "applied",  # the gradient that the optimizer is given
    "weight",  # when the step is over
    "operator",  # one of its results
    "fact",  # about the run, with no tensor
]
Pass = Literal["forward", "recompute", "backward"]
Fact = Literal[
    "seeded",  # its text names the generators for which the job set no seed of its own
    "compiled",
    "autocast",  # its text is that type's epsilon
    "optimizer",  # its text is the settings, as JSON
    "stepped",  # this step is complete
    "skipped",  # the step has too many passes, and the later ones are not recorded
    "stopped",  # it would have gone on
    "trouble",  # the recorder itself failed, and its text says how
]
COMPILED = "a compiled function"  # stands for a module
GIVEN = "given"  # stands for an operator, where a tensor was made before the recording


class Fingerprint(TypedDict):
    shape: list[int]  # of the whole tensor, if its sharding is known
    epsilon: float  # of its type; 0 for integers
    # Base64 of doubles: the transform, then that of the sum of the rows, each as complex numbers
    values: str
    squares: float | None  # their sum; None for one term of a sum over ranks
    bits: int  # a checksum that tells any two tensors apart
    nonfinite: int  # elements, which the values and squares have small numbers in place of
    whole: str  # the same in the shards of one tensor; "" if it is not known to be a shard
    shards: int


class Record(TypedDict, total=False):
    step: int  # from 1
    rank: int
    time: float
    kind: Kind
    during: Pass
    name: str  # of a module, a parameter or a `Fact`; "" is the model
    slot: str  # which of the module's arguments or results
    turn: int  # how many such calls came before it in this pass
    training: bool  # the outermost module is, which tells a step's own calls from an evaluation's
    own_mode: bool  # this module is training
    caller: str | None  # the module that called this one
    computed: bool  # autograd follows it
    drew: int  # a checksum of the random state, if that changed since the last module's edge
    fingerprint: Fingerprint
    text: str  # why there is no fingerprint, or a fact's value
    frames: list[Any]  # the user's, innermost first: a file, a line's number and its text
    made_by: int  # the number of the operator that it is, or that made it
    # Only of operators
    operator: str
    inputs: list[int]
    uses: list[str]  # parameters
    forward: int  # of one in the backward: the operator whose gradient it computes
