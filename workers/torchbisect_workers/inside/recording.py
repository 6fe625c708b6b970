"""Notes which lines of torch a probe's Python runs, outside torch's own imports.

It is compiled under a file name that Dynamo skips, and calls only C functions, so that Dynamo
compiles the same with and without it. Each event is written at once, as the process may be killed:

call   FILE FUNCTION FILE LINE   a function's first call, and where in torch it was called from
line   FILE LINE                 a line's first run
raise  TYPE FUNCTION             each exception of a class of torch's, and its raiser's caller
"""

from __future__ import annotations

import os
import posix
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType
    from typing import Any

PACKAGES = ("torch", "torchgen", "functorch")
MOST_RAISED = 10_000


class Recorder:
    def __init__(self, out: int, site: str) -> None:
        self.out, self.site = out, f"{site}/"
        self.folders = tuple(f"{site}/{package}/" for package in PACKAGES)
        self.importing: Any = None  # the frame of the outermost module of torch that is loading
        self.raised = 0

    def tell(self, text: str) -> None:
        try:  # noqa: SIM105 - contextlib is Python
            posix.write(self.out, f"{text}\n".encode(errors="replace"))
        except OSError:
            pass

    def file(self, code: CodeType) -> str:
        """The code's file within site-packages, if it is torch's."""
        name = code.co_filename
        return name[len(self.site) :] if name.startswith(self.folders) else ""

    def called(self, frame: Any) -> None:
        code, caller = frame.f_code, frame.f_back
        while caller is not None and not self.file(caller.f_code):
            caller = caller.f_back
        source = "\t0" if caller is None else f"{self.file(caller.f_code)}\t{caller.f_lineno or 0}"
        name = getattr(code, "co_qualname", code.co_name)
        self.tell(f"call\t{self.file(code)}\t{name}\t{source}")

    def on_exception(self, frame: Any, error: BaseException, traceback: Any) -> None:
        kind = type(error)
        is_new = traceback is None or traceback.tb_next is None
        if is_new and str(kind.__module__).partition(".")[0] in PACKAGES:
            self.raised += 1
            if self.raised <= MOST_RAISED:
                caller = frame.f_back.f_code if frame.f_back else frame.f_code
                self.tell(f"raise\t{kind.__name__}\t{self.file(caller)}:{caller.co_name}")

    def begins_import(self, frame: Any) -> bool:
        is_module = frame.f_code.co_name == "<module>" and frame.f_locals is frame.f_globals
        if is_module and frame.f_globals.get("__name__") != "__main__":
            self.importing = frame
        return self.importing is frame

    def trace(self) -> None:
        """Record through `sys.settrace`, which reaches only the threads that Python starts."""
        tracers: dict[int, Any] = {}  # by id, as hashing code is slow
        kept: list[CodeType] = []  # so that no id is used again

        def in_import(_frame: Any, event: str, _arg: Any) -> Any:
            if event == "return":
                self.importing = None
            return in_import

        def on_call(frame: Any, _event: str, _arg: Any) -> Any:
            if self.importing is not None:
                return None
            code = frame.f_code
            if id(code) not in tracers:
                file = self.file(code)
                if file and self.begins_import(frame):
                    return in_import
                kept.append(code)
                tracers[id(code)] = self.tracer(file) if file else None
                if file:
                    self.called(frame)
            return tracers[id(code)]

        __import__("threading").settrace(on_call)
        sys.settrace(on_call)

    def tracer(self, file: str) -> Any:
        seen: set[int] = set()

        def on_event(frame: Any, event: str, arg: Any) -> Any:
            if event == "line":
                if frame.f_lineno not in seen:
                    seen.add(frame.f_lineno)
                    self.tell(f"line\t{file}\t{frame.f_lineno or 0}")
            elif event == "exception":
                self.on_exception(frame, arg[1], arg[2])
            return on_event

        return on_event

    def monitor(self, monitoring: Any, tool: int) -> None:
        """Record through `sys.monitoring`, which reaches every thread, and each line only once."""
        events = monitoring.events

        def on_start(code: CodeType, _offset: int) -> Any:
            if self.file(code):
                if self.importing is not None:
                    return None
                if self.begins_import(sys._getframe(1)):
                    monitoring.set_local_events(tool, code, events.PY_RETURN)
                    return None
                monitoring.set_local_events(tool, code, events.LINE)
                self.called(sys._getframe(1))
            return monitoring.DISABLE

        def on_line(code: CodeType, line: int) -> Any:
            if self.importing is not None:
                return None
            self.tell(f"line\t{self.file(code)}\t{line}")
            return monitoring.DISABLE

        def on_end(code: CodeType, *_: Any) -> None:
            if self.importing is not None and self.importing.f_code is code:
                self.importing = None

        def on_raise(code: CodeType, _offset: int, error: BaseException) -> None:
            if self.importing is None and self.file(code):
                self.on_exception(sys._getframe(1), error, error.__traceback__)

        monitoring.use_tool_id(tool, "torchbisect")
        monitoring.register_callback(tool, events.PY_START, on_start)
        monitoring.register_callback(tool, events.LINE, on_line)
        monitoring.register_callback(tool, events.PY_RETURN, on_end)
        monitoring.register_callback(tool, events.PY_UNWIND, on_end)
        monitoring.register_callback(tool, events.RAISE, on_raise)
        monitoring.set_events(tool, events.PY_START | events.PY_UNWIND | events.RAISE)


def begin(out: int, site: str) -> None:
    recorder = Recorder(out, os.path.normpath(site))
    if monitoring := getattr(sys, "monitoring", None):
        recorder.monitor(monitoring, 4)  # an ID that Python reserves for no kind of tool
    else:
        recorder.trace()
