"""Tells where one step of a job ends and the next begins, and stops the job after enough of them.

A step ends at the next forward, since a job may copy or exchange weights after its optimizer.
"""

from __future__ import annotations

import os
import weakref
from typing import Any

import torch
import torch.distributed as dist

from .fingerprints import sums_of
from .interventions import Seeds
from .journal import Journal
from .names import Names
from .protocol import Watch
from .shards import weight_of

# Calls of a model in a row. Inference is cut into steps of so many, and a long evaluation short.
MOST_PASSES = 64


class Steps:
    def __init__(self, watch: Watch, journal: Journal, names: Names) -> None:
        self._watch, self._journal, self._names = watch, journal, names
        self.optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self.is_over = False
        self.is_skipping = False  # the rest of a long evaluation
        self.is_in_closure = False  # an optimizer's, which runs the forward and the backward
        self._stepped: list[Any] = []  # the optimizers of this step
        self._kept: list[Any] = []  # the models, until their weights after the step are read
        self._witness: tuple[str, int] | None = None  # a parameter and its bits, at the backward
        self._passes = 0  # in a row, that train nothing
        self._has_trained = False
        self._seeds = Seeds(watch)

    def begin_forward(self) -> None:
        is_inference = not (self._has_trained or self.optimizers)
        if self._is_updated() or (is_inference and self._passes == MOST_PASSES):
            self._end(goes_on=True)
        is_training = torch.is_grad_enabled() and not is_inference
        self._passes = 0 if is_training else self._passes + 1
        self.is_skipping = self._passes > MOST_PASSES
        if self._passes == MOST_PASSES + 1:
            self._journal.write({"kind": "fact", "name": "skipped"})

    def begin_backward(self) -> None:
        if self._is_updated():  # the forward was not seen
            self._end(goes_on=True)
        self._passes, self.is_skipping, self._has_trained = 0, False, True

    def end_backward(self) -> None:
        """In a job that has no optimizer, the step will end when one parameter has changed."""
        if self.optimizers:
            return
        trained = [(name, p) for name, p in self._names.parameters().items() if p.requires_grad]
        used = [(name, p) for name, p in trained if p.is_leaf and p.grad is not None]
        if trained:
            name, parameter = (used or trained)[-1]
            self._witness = name, _bits(parameter)
            self._keep_models()

    def begin_update(self, optimizer: Any) -> None:
        if any(optimizer is other for other in self._stepped):
            self._end(goes_on=True)
        self._stepped.append(optimizer)
        self._has_trained = True
        self._keep_models()

    def abandon_update(self) -> None:
        """It has failed midway, so the weights tell nothing."""
        self._stepped = []

    def exit(self) -> None:
        if self.is_over:
            return
        if self._is_updated():
            self._end(goes_on=False)
        elif self._names.models:
            self._flush()

    def _keep_models(self) -> None:
        self._kept = [model.root() for model in self._names.models]

    def _is_updated(self) -> bool:
        if self._stepped or not self._witness:
            return bool(self._stepped) and not self.is_in_closure
        name, bits = self._witness
        parameter = self._names.parameters().get(name)
        return parameter is not None and _bits(parameter) != bits

    def _end(self, *, goes_on: bool) -> None:
        journal = self._journal
        if self._has_trained and self._watch.fingerprints:
            for name, parameter in self._names.parameters().items():
                journal.tensor({"kind": "weight", "name": name}, parameter, weight_of)
        self._flush()
        journal.write({"kind": "fact", "name": "stepped"})
        self._stepped, self._kept, self._witness, self._passes = [], [], None, 0
        if goes_on and journal.step == self._watch.steps:
            journal.fact("stopped")
            self.is_over = True
            _tell_supervisor(journal.folder)
        journal.step += 1

    def _flush(self) -> None:
        if self._journal.step == 1 and (generators := list(self._seeds.relied_on())):
            self._journal.fact("seeded", " and ".join(generators))
        self._journal.flush()


def _bits(parameter: Any) -> int:
    return sums_of(weight_of(parameter)).read()["bits"]


def _tell_supervisor(scratch: str) -> None:
    """It ends the probe once every rank of this node has said so. Until then the job runs on."""
    ranks = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
    events = os.open(os.path.join(scratch, "events"), os.O_WRONLY | os.O_NONBLOCK)
    os.write(events, f"enough {os.environ.get('LOCAL_WORLD_SIZE', ranks)}\n".encode())
    os.close(events)
