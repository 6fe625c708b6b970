"""The recorder of `bisect reduce`: what a script's expressions come to, and what it touches.

A script is rewritten to call `_bisect`, which is a `Recorder`. Each event is a line of JSON:

ran       INDEX                                      a statement, the first time
value     INDEX KIND SOURCE FORM SUM IS_COMPILED     one of the first few that an expression had
items     INDEX COUNT                                of a loop that has ended
call      INDEX CALLEE ARGUMENTS RESULT OPTIONS SET_UP AUTOCAST
                                                     enough to make that call again
effect    KIND NAME LINES                            `read`, `write` or `start`, by those lines
module    NAME FILE                                  one that was imported
watched   INDEX ORDER NUMBERS                        or else text, that two sides are compared by

A source is Python that gives a like value. Tensors become seeded ones. Text is never written down,
only `_text(DIGEST)`, which means nothing to one who does not know the word already. A tensor's
sizes are `_shape(...)`, so that they can be told from other numbers.
"""

from __future__ import annotations

import atexit
import builtins
import contextlib
import functools
import importlib
import inspect
import json
import os
import sys
import tempfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

NAME = "_bisect"
UNKNOWN = "_unknown"
MOST_VALUES = 3  # of one expression
MOST_ITEMS, MOST_DEPTH, LONGEST = 24, 4, 600  # of one source
MOST_NUMBERS, LONGEST_TEXT, MOST_WATCHED = 512, 200, 200
MOST_COLUMNS = 4
_PLAIN = (bool, int, float, type(None), type(...))
_OF_THE_SYSTEM = ("/proc/", "/sys/", "/dev/", "/etc/", "/usr/")


def text_digest(text: str) -> int:
    return zlib.crc32(text.encode(errors="replace"))


class Value(NamedTuple):
    kind: str  # constant, container, tensor, data (tensors in a container), module or object
    source: str
    form: str = ""  # a tensor's shape and type, or an object's class
    total: float = 0.0  # of a tensor's elements


def _seeded(tensor: Any) -> Value:
    torch = sys.modules["torch"]
    form = f"{tuple(tensor.shape)} {tensor.dtype}"
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    if not is_plain or tensor.is_meta or tensor.is_complex():
        return Value("tensor", UNKNOWN, form)
    # Made in the order of its strides, so that the layout is the same too
    order = sorted(range(tensor.dim()), key=lambda axis: -tensor.stride(axis))
    is_permuted = not tensor.is_contiguous() and tensor.permute(order).is_contiguous()
    plain = (tensor.permute(order) if is_permuted else tensor).detach()
    if _has_unlike_columns(tensor):
        columns = (_seeded(plain[..., at].contiguous()).source for at in range(plain.shape[-1]))
        return Value("tensor", f"torch.stack([{', '.join(columns)}], -1)", form, float(plain.sum()))
    source, usual = _factory(plain)
    options = [f"dtype={tensor.dtype}"] if tensor.dtype != usual else []
    if tensor.device.type != "cpu":
        options.append(f"device={tensor.device.type!r}")
    if tensor.requires_grad:
        options.append("requires_grad=True")
    source = ", ".join([source, *options]) + ")"
    if is_permuted:
        source += f".permute{tuple(map(order.index, range(len(order))))}"
    return Value("tensor", source, form, float(plain.double().sum()))


def _has_unlike_columns(tensor: Any) -> bool:
    """Whether it is a table of indices, in which each column counts something else."""
    if tensor.is_floating_point() or tensor.dim() != 2 or not tensor.is_contiguous():
        return False
    rows, columns = tensor.shape
    if not 2 <= columns <= MOST_COLUMNS < rows:
        return False
    highest = tensor.long().amax(0)
    return bool(highest.max() > 4 * (highest.min() + 1))


def _shape(sizes: Iterable[int]) -> str:
    return f"_shape({', '.join(map(str, sizes))})"


def _factory(tensor: Any) -> tuple[str, Any]:
    """A call that is left open for options, and the type that it gives without them."""
    torch, shape = sys.modules["torch"], tuple(tensor.shape)
    sizes = ", ".join(map(str, shape)) or "()"
    numbers = tensor.double()
    low, high = (float(numbers.min()), float(numbers.max())) if tensor.numel() else (0.0, 0.0)
    if low == high and low in (0, 1):
        return f"torch.{'ones' if low else 'zeros'}({sizes}", torch.float32
    if tensor.is_floating_point():
        return f"torch.{'rand' if low >= 0 else 'randn'}({sizes}", torch.float32
    if len(shape) == 1 and numbers.tolist() == list(range(shape[0])):
        return f"torch.arange({sizes}", torch.int64
    start = "" if 0 <= low <= high / 2 else f"{int(low)}, "
    return f"torch.randint({start}{int(high) + 1}, {_shape(shape)}", torch.int64


class Describer:
    """Turns values into sources."""

    def __init__(self) -> None:
        self.made: dict[int, tuple[Any, str]] = {}  # by its ID: an object, and how it was made

    def value(self, value: Any, depth: int = 0) -> Value:
        torch, kind = sys.modules.get("torch"), type(value)
        if kind in _PLAIN or kind is range:
            is_odd = kind is float and value - value != 0
            return Value("constant", f"float('{value}')" if is_odd else repr(value))
        if kind is str or isinstance(value, os.PathLike):
            return self._text(value)
        if isinstance(value, getattr(torch, "Tensor", ())):
            return _seeded(value)
        if kind.__module__ == "torch" and kind.__name__ in ("dtype", "device"):
            source = str(value) if kind.__name__ == "dtype" else f"torch.device({value.type!r})"
            return Value("constant", source)
        if kind.__module__ == "torch" and kind.__name__ == "Size":
            return Value("constant", _shape(value))
        if name := _name_of(value):
            return Value("constant", name)
        if (fields := _fields(value)) and _name_of(kind) and depth < MOST_DEPTH:
            parts = self._container(fields, depth)
            source = f"{_name_of(kind)}({self.arguments((), fields, depth)})"
            is_batch = parts.kind == "data"
            return (
                parts._replace(source=source)
                if is_batch
                else Value("object", source, kind.__name__)
            )
        if isinstance(value, (tuple, list, Mapping)) and depth < MOST_DEPTH:
            return self._container(value, depth)
        is_module = isinstance(value, getattr(getattr(torch, "nn", None), "Module", ()))
        source = self._object(value, depth) if depth < MOST_DEPTH else UNKNOWN
        return Value("module" if is_module else "object", source, kind.__name__)

    def arguments(self, args: Iterable[Any], keywords: Mapping[str, Any], depth: int = 0) -> str:
        sources = [self.value(each, depth + 1).source for each in args]
        sources += [f"{name}={self.value(v, depth + 1).source}" for name, v in keywords.items()]
        return ", ".join(sources)

    def _text(self, value: Any) -> Value:
        text = str(value)
        source = f"_text({text_digest(text)})"
        if os.path.isabs(text):
            source = f"_path({text_digest(os.path.realpath(text))})"
        return Value("constant", source if type(value) is str else f"pathlib.Path({source})")

    def _container(self, value: Any, depth: int) -> Value:
        if len(value) > MOST_ITEMS:
            return Value("object", UNKNOWN, type(value).__name__)
        is_mapping = isinstance(value, Mapping)
        items = [self.value(each, depth + 1) for each in (value.values() if is_mapping else value)]
        sources = [item.source for item in items]
        kinds = {item.kind for item in items}
        kind = "data" if kinds & {"tensor", "data"} else "container"
        if is_mapping:
            keys = (self.value(key, depth + 1).source for key in value)
            source = "{" + ", ".join(map("{}: {}".format, keys, sources)) + "}"
        elif isinstance(value, list):
            source = f"[{', '.join(sources)}]"
        else:
            source = f"({''.join(f'{each}, ' for each in sources)})"
            kind = "constant" if kinds <= {"constant"} else kind
        is_special = type(value) not in (tuple, list, dict)
        if kinds & {"module", "object"} or (is_special and kind != "data"):
            kind = "object"
        form = " ".join(item.form for item in items)
        return Value(kind, source, form, sum(item.total for item in items))

    def _object(self, value: Any, depth: int) -> str:
        names = {each.__name__ for each in type(value).__mro__}
        if "Dataset" in names and hasattr(value, "__len__"):
            return f"[{self.value(value[0], depth + 1).source} for _ in range({len(value)})]"
        if id(value) in self.made:
            return self.made[id(value)][1]
        if type(value).__name__.endswith("Namespace"):
            return f"types.SimpleNamespace({self.arguments((), vars(value), depth)})"
        return UNKNOWN


def _fields(value: Any) -> dict[str, Any]:
    """Of a named tuple, or of a data class that has no more to it."""
    kind = type(value)
    if hasattr(kind, "__dataclass_fields__") and not isinstance(value, Mapping):
        names = [name for name, each in kind.__dataclass_fields__.items() if each.init]
        return {name: getattr(value, name) for name in names}
    return dict(zip(kind._fields, value)) if hasattr(kind, "_fields") else {}


def _name_of(value: Any) -> str:
    """Of a class or a function of the script's top level, or of torch."""
    if not (inspect.isclass(value) or inspect.isfunction(value) or inspect.isbuiltin(value)):
        return ""
    name = value.__name__
    parts = (value.__module__ or "").split(".")
    if parts[0] in ("__main__", "torch"):
        for module in (".".join(parts[: n + 1]) for n in range(len(parts))):
            if getattr(sys.modules.get(module), name, None) is value:
                return f"{module}.{name}".removeprefix("__main__.")
    return ""


class Recorder:
    def __init__(self, out: int, site: str) -> None:
        self._out, self._site = out, site
        self._describer = Describer()
        self._told: set[object] = set()
        self._values: dict[int, list[str]] = {}
        self._counts: dict[object, int] = {}
        self._calls: dict[int, list[Any]] = {}
        self._operands: dict[int, list[Any]] = {}  # of the calls that are under way
        self._compiled: dict[int, tuple[Any, str]] = {}  # by its ID: a module, and the options
        self._compiling: list[str] = []  # the options of the compiled calls that are under way
        self._sites: dict[int, int] = {}  # by its ID, the call that made an object first
        self._watched = 0
        self._is_busy = False

    def _tell(self, *event: object) -> None:
        os.write(self._out, json.dumps(event).encode() + b"\n")

    def _is_first(self, key: object, most: int = 1) -> bool:
        self._counts[key] = self._counts.get(key, 0) + 1
        return self._counts[key] <= most

    def _quietly(self, work: Any, *args: Any) -> None:
        """Describing a value may run the script's own code, or fail. Neither is the script's."""
        if not self._is_busy:
            self._is_busy = True
            try:
                work(*args)
            except Exception:
                pass
            finally:
                self._is_busy = False

    # Which modules are the project's

    def survey(self) -> None:
        """Tell of each module that is imported by the time that the program ends."""
        self._without_compiler()
        atexit.register(self._tell_modules, os.getcwd())

    def _tell_modules(self, folder: str) -> None:
        theirs = (os.path.dirname(os.__file__), os.path.dirname(os.path.dirname(__file__)))
        for name, module in list(sys.modules.items()):
            file: Any = vars(module).get("__file__") if type(module) is type(sys) else None
            is_python = isinstance(file, str) and file.endswith(".py")
            if is_python and not file.startswith(theirs):
                self._tell("module", name, os.path.relpath(file, folder))

    # What each expression is

    def profile(self, calls: str) -> None:
        """`calls` has for each call its callee, and the name and index of each argument."""
        self._calls = {int(index): parts for index, parts in json.loads(calls).items()}
        for callee, arguments in self._calls.values():
            for index in (callee, *(index for _, index in arguments)):
                self._operands[index] = []
        self._script, self._folder = sys._getframe(1).f_code.co_filename, os.getcwd()
        self._without_compiler()
        sys.addaudithook(self._hear)

    def ran(self, index: int) -> None:
        if not self._is_busy and self._is_first(("ran", index)):
            self._tell("ran", index)

    def note(self, index: int, value: Any) -> Any:
        if self._is_busy:
            return value
        if index in self._calls:
            self._quietly(self._note_call, index, value)
        if index in self._operands:
            self._operands[index].append(value)
        self._quietly(self._note_value, index, value)
        return value

    def items(self, index: int, values: Iterable[Any]) -> Iterator[Any]:
        count = 0
        try:
            for value in values:
                count += 1
                yield self.note(index, value)
        finally:
            if self._is_first(("items", index)):
                self._tell("items", index, count)

    def _note_value(self, index: int, value: Any) -> None:
        known = self._values.setdefault(index, [])
        is_cheap = isinstance(value, (*_PLAIN, str, tuple))  # one of those may change late
        if len(known) < MOST_VALUES and self._is_first(index, 1000 if is_cheap else 8):
            kind, source, form, total = self._describer.value(value)
            if source not in known:
                known.append(source)
                source = source if len(source) <= LONGEST else UNKNOWN
                self._tell("value", index, kind, source, form, total, bool(self._compiling))

    def _note_call(self, index: int, result: Any) -> None:
        callee, arguments = self._calls[index]
        function = callee if isinstance(callee, str) else self._operands[callee].pop()
        given = [(name, self._operands[at].pop()) for name, at in arguments]
        if not self._is_first(("call", index), MOST_VALUES):
            return
        args: list[Any] = []
        keywords: dict[str, Any] = {}
        for name, value in given:
            if name in ("", "*"):
                args += value if name else [value]
            else:
                keywords.update(value if name == "**" else {name: value})
        describer, source = self._describer, self._callee(function)
        is_new = id(result) not in describer.made and source != UNKNOWN
        if is_new and describer.value(result).kind in ("module", "object"):
            describer.made[id(result)] = result, f"{source}({describer.arguments(args, keywords)})"
            self._sites[id(result)] = index
        if self._counts["call", index] == 1 and not isinstance(callee, str):
            self._tell_call(index, source, describer.arguments(args, keywords), result, [])

    def _callee(self, function: Any) -> str:
        if isinstance(function, str):
            return function
        if inspect.ismethod(function):
            return f"{self._describer.value(function.__self__).source}.{function.__name__}"
        return _name_of(function) or UNKNOWN

    def _tell_call(
        self, site: int, callee: str, given: str, result: Any, set_up: list[str]
    ) -> None:
        options = self._compiling[-1] if self._compiling else None
        if UNKNOWN not in callee and (found := _first_tensor(result)):
            self._tell("call", site, callee, given, found, options, set_up, _autocast())

    def _without_compiler(self) -> None:
        """Dynamo would trace the recorder too. What it would have compiled is noted."""
        torch: Any = importlib.import_module("torch")
        if not hasattr(torch, "compile"):
            return
        real = torch.compile

        def compile(model: Any = None, **options: Any) -> Any:
            caller = sys._getframe(1)
            is_torchs = caller.f_globals["__name__"].startswith("torch.")
            if is_torchs and caller.f_code.co_name != "compile":  # as `cond`, which needs it
                return real(model, **options)
            if is_torchs:  # `module.compile()`, which then calls what this returns
                compile(model.__self__, **options)
                return model
            if model is None:
                return functools.partial(compile, **options)
            given = ", ".join(f"{k}={v!r}" for k, v in options.items() if v is not None)
            if isinstance(model, getattr(getattr(torch, "nn", None), "Module", ())):
                self._compiled[id(model)] = model, given
                return model
            return functools.wraps(model)(lambda *a, **k: self._under(given, model, a, k))

        torch.compile = compile
        if hasattr(torch, "nn"):
            call = torch.nn.Module.__call__
            torch.nn.Module.__call__ = lambda module, *a, **k: self._forward(call, module, a, k)

    def _under(self, options: str, function: Any, args: Any, keywords: Any) -> Any:
        self._compiling.append(options)
        try:
            return function(*args, **keywords)
        finally:
            self._compiling.pop()

    def _forward(self, call: Any, module: Any, args: Any, keywords: Any) -> Any:
        def run() -> Any:
            result = call(module, *args, **keywords)
            site = self._sites.get(id(module))
            if site is not None and self._is_first(("forward", site)):
                self._quietly(self._note_forward, site, module, args, keywords, result)
            return result

        if id(module) in self._compiled:
            return self._under(self._compiled[id(module)][1], run, (), {})
        return run()

    def _note_forward(self, site: int, module: Any, args: Any, keywords: Any, result: Any) -> None:
        callee, given = self._describer.value(module), self._describer.arguments(args, keywords)
        set_up = [] if module.training else ["eval()"]
        for name, part in list(module.named_modules())[1:]:
            if id(part) in self._compiled:
                set_up.append(f"get_submodule({name!r}).compile({self._compiled[id(part)][1]})")
        self._tell_call(site, callee.source, given, result, set_up)

    # What it reads, writes and starts

    def _hear(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "open" or event.startswith(("os.", "shutil.", "subprocess.")):
            self._quietly(self._note_effect, event, args)

    def _note_effect(self, event: str, args: tuple[Any, ...]) -> None:
        from torchbisect_workers.inside import confinement

        if event in confinement.STARTS:
            self._effect("start", confinement.command_of(args[confinement.STARTS[event]]))
        written = confinement.changed_paths(event, args)
        for path in written:
            self._told.add(path)
            if not confinement.is_inside(path, [self._folder]):
                self._effect("write", path)
        if event in ("open", "os.listdir", "os.scandir") and not written:
            path = os.path.realpath(os.fsdecode(args[0] or "."))
            theirs = (*_OF_THE_SYSTEM, self._site, sys.base_prefix, tempfile.gettempdir() + "/tmp")
            is_code = path.endswith((".py", ".pyc")) or path in self._told
            is_code |= path == os.path.dirname(os.path.realpath(self._script))  # it is on sys.path
            if os.path.exists(path) and not is_code and not path.startswith(theirs):
                self._effect("read", os.path.relpath(path, self._folder))

    def _effect(self, kind: str, name: str) -> None:
        frame: Any = sys._getframe()
        lines = []
        while frame is not None:
            if frame.f_code.co_filename.startswith("<frozen importlib.") and kind != "start":
                return
            if frame.f_code.co_filename == self._script:
                lines.append(frame.f_lineno)
            frame = frame.f_back
        if lines and self._is_first((kind, lines[0]), MOST_ITEMS):
            self._tell("effect", kind, name, lines)

    # What two sides are compared by

    def watch(self, index: int, value: Any) -> None:
        """`value` is a function that gives it."""
        self._quietly(self._watch, index, value)

    def _watch(self, index: int, give: Any) -> None:
        value = give()
        self._watched += 1
        if hasattr(value, "detach"):
            flat = value.detach().flatten()
            value = flat[:: stride_for(len(flat))].double().tolist()
        else:
            value = [float(value)] if isinstance(value, (int, float)) else str(value)[:LONGEST_TEXT]
        if self._is_first(("watch", index), MOST_WATCHED):
            self._tell("watched", index, self._watched, value)


def stride_for(length: int) -> int:
    return length // MOST_NUMBERS + 1


def _autocast() -> str:
    """The context that gives the same precision, if any is needed."""
    torch = sys.modules["torch"]
    with contextlib.suppress(AttributeError, TypeError):  # before 2.4
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda", "xpu")):
            return f"torch.autocast({device!r}, dtype={torch.get_autocast_dtype(device)})"
    return ""


def _first_tensor(result: Any, depth: int = 0) -> tuple[str, bool] | None:
    """The subscripts that lead to a tensor, and whether it has a gradient. Such a one is first."""
    if hasattr(result, "requires_grad"):
        return "", bool(result.requires_grad)
    if not isinstance(result, (tuple, list, Mapping)) or depth > 1:
        return None
    items = result.items() if isinstance(result, Mapping) else enumerate(result)
    inner = ((key, _first_tensor(item, depth + 1)) for key, item in items)
    found = [(f"[{key!r}]{each[0]}", each[1]) for key, each in inner if each]
    return max(found, key=lambda each: each[1], default=None)


def begin(out: int, site: str) -> None:
    setattr(builtins, NAME, Recorder(out, site))
