"""Gives each module and parameter its model's own name for it, without wrappers' prefixes."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from .shards import local_of

# The only child of torch.compile's, a checkpoint's, FSDP's, DDP's or DeepSpeed's wrapper
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "module")


class Model(NamedTuple):
    root: weakref.ref[Any]
    name: str  # "" for the first, and for its other pipeline stages
    kind: str  # its class

    def parameters(self) -> dict[str, Any]:
        """As they are now, since FSDP swaps them. A tied one has its first name."""
        found: dict[int, tuple[str, Any]] = {}
        for name, module in walk(self.root(), self.name):
            for own, parameter in module._parameters.items():
                if parameter is not None:
                    found.setdefault(id(parameter), (joined(name, own), parameter))
        return dict(found.values())


class Names:
    def __init__(self) -> None:
        self.models: list[Model] = []  # the trees with parameters that have been used
        self.masters: dict[str, Any] = {}  # an optimizer's wider copies of parameters
        self._searched: set[tuple[int, int]] = set()
        # By identity, since a module may define equality
        self._modules: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._names: dict[int, str] = {}

    def created(self, module: Any) -> None:
        self._modules[id(module)] = module
        self._names.pop(id(module), None)

    def of(self, module: Any) -> str | None:
        """None until `adopt` has met its tree, and in a tree without parameters."""
        module = unwrapped(module)
        return self._names.get(id(module)) if self._modules.get(id(module)) is module else None

    def roots(self) -> list[Any]:
        parents = self._parents()
        return [module for key, module in list(self._modules.items()) if key not in parents]

    def adopt(self, module: Any) -> Model | None:
        """Name the module's tree. Returns that if it is a new model."""
        parents, seen = self._parents(), set()
        while id(module) in parents and id(module) not in seen:
            seen.add(id(module))
            module = parents[id(module)]
        root = unwrapped(module)
        known = next((model for model in self.models if model.root() is root), None)
        model = known or self._new_model(root)
        if model is None:
            return None
        for name, each in walk(module, model.name):
            self._modules[id(each)], self._names[id(each)] = each, name
        if known:
            return None
        self.models.append(model)
        return model

    def parameters(self) -> dict[str, Any]:
        return {name: each for model in self.models for name, each in model.parameters().items()}

    def find_masters(self, optimizer: Any) -> None:
        """Name the optimizer's tensors that are copies of parameters, before it first steps."""
        if (id(optimizer), len(self.models)) in self._searched:
            return
        self._searched.add((id(optimizer), len(self.models)))
        given = {id(p): p for group in optimizer.param_groups for p in group["params"]}
        free = {name: p for name, p in self.parameters().items() if given.pop(id(p), None) is None}
        for copy in given.values():
            if name := next((name for name, p in free.items() if _is_copy(copy, p)), None):
                self.masters[name] = copy
                del free[name]

    def _new_model(self, root: Any) -> Model | None:
        model = Model(weakref.ref(root), "", type(root).__name__.removeprefix("FSDP"))
        if not (own := model.parameters()):
            return None
        stages = [each for each in self.models if not each.name]
        if all(e.kind == model.kind and own.keys().isdisjoint(e.parameters()) for e in stages):
            return model
        earlier = sum(each.kind == model.kind for each in self.models)
        return model._replace(name=f"{model.kind}#{earlier + 1}" if earlier else model.kind)

    def _parents(self) -> dict[int, Any]:
        parents: dict[int, Any] = {}
        for module in list(self._modules.values()):
            for child in _children(module).values():
                if not _is_graph(module):  # the compiler's own, which borrows the job's modules
                    parents.setdefault(id(child), module)
        return parents


def walk(module: Any, name: str, seen: set[int] | None = None) -> Iterator[tuple[str, Any]]:
    """Each module of a tree once. A wrapper has the name of what it wraps."""
    seen = set() if seen is None else seen
    if module is None or id(module) in seen:
        return
    seen.add(id(module))
    yield name, module
    for own, child in _children(module).items():
        yield from walk(child, name if _is_wrapper(module) else joined(name, own), seen)


def joined(parent: str, own: str) -> str:
    return f"{parent}.{own}" if parent else own


def _is_copy(copy: Any, parameter: Any) -> bool:
    ours, theirs = local_of(parameter), local_of(copy)
    is_alike = ours.shape == theirs.shape and parameter.requires_grad and not ours.is_meta
    return bool(is_alike and ours.equal(theirs.to(ours)))


def _children(module: Any) -> dict[str, Any]:
    children = vars(module).get("_modules", {})
    return {name: child for name, child in children.items() if child is not None}


def _is_wrapper(module: Any) -> bool:
    children = list(_children(module))
    return len(children) == 1 and children[0] in _WRAPPED


def unwrapped(module: Any) -> Any:
    while _is_wrapper(module):
        [module] = _children(module).values()
    return module


def _is_graph(module: Any) -> bool:
    return "_graph" in vars(module)
