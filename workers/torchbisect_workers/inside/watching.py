"""Notes what a probe's Pythons read, look for, list and write, and the variables that they read.

Dynamo must compile the same with and without it. So this code bears a file name that Dynamo skips,
and calls only C functions. `os.environ` keeps its code, which Dynamo traces: its keys merely pass
through a codec of ours.

An event is three fields that each end in NUL: its kind, its subject and a detail. The kind is in
capitals if the repro's own code asked, and not a library.
"""

from __future__ import annotations

import _functools  # type: ignore[import-not-found]
import codecs
import os
import posix
import sys

TYPE_CHECKING = False  # importing `typing` would slow every Python's start
if TYPE_CHECKING:
    from types import CodeType
    from typing import Any

# Lines: this file, the log, whether child Pythons are watched, the folder and the top-level names
# of the package under test, and then folders to ignore.
VARIABLE = "BISECT_WATCH"
FILE_NAME = "<frozen importlib: torchbisect>"
STARTED_BY_SITE = "_torchbisect_watching"
MOST_EVENTS = 200_000  # of one process
MOST_ASKED = 50  # times that one call is traced back to who made it; a hot loop then costs little

_ENCODING = sys.getfilesystemencoding()
_STDLIB = os.path.dirname(os.__file__) + "/"
_TOOL = os.path.dirname(os.path.dirname(sys._getframe().f_code.co_filename)) + "/"
_SITES = (
    "/site-packages",
    "/dist-packages",
    f"/python{sys.version_info[0]}{sys.version_info[1]}.zip",
)
# These functions and modules look at a path on the way to something else, and decide nothing.
_PASSERS_BY = ("realpath", "resolve", "samefile", "makedirs", "mkdir", "shutil")
_LAUNCHERS = ("subprocess", "os", "asyncio")
_SPAWNERS = ("multiprocessing.popen_spawn_posix", "multiprocessing.popen_forkserver")
_PASS_VARIABLES_ON = ("torch", "triton", "torchbisect_workers", "")
_DOWNLOADERS = ("download", "urlretrieve")


class Watcher:
    def __init__(self) -> None:
        self.log = self.site = ""
        self.reaches_children = False
        self.pinned: list[str] = []
        sites = (f"{entry}/" for entry in sys.path if entry.endswith(_SITES))
        self.ignored = (_TOOL, _STDLIB, *sites)
        self.asked: dict[tuple[str, object], int] = {}
        self.last_test: tuple[str, object, int] = ("", None, 0)  # its path, code and line
        self.seen: set[tuple[str, str]] = set()
        self.listed_keys: dict[bytes, str] = {}
        self.busy: set[int] = set()  # threads that are inside a handler
        self.fetching: set[int] = set()  # threads that sent a request, and wrote nothing since

    def begin(self, settings: str) -> None:
        _, self.log, children, self.site, pinned, *ignored = settings.split("\n")
        self.reaches_children, self.pinned = bool(children), pinned.split()
        self.ignored += tuple(ignored)
        earlier = [event for event in self.seen if event[0].lower() == "variable"]
        self.seen.clear()
        self.asked.clear()
        for kind, name in earlier:  # a warm process read these for it
            self.tell(kind, name)
        self.tell("python", "")
        self.tell("module", " ".join({name.partition(".")[0] for name in sys.modules}))

    def tell(self, kind: str, subject: str, detail: str = "") -> None:
        if (kind, subject) in self.seen or len(self.seen) > MOST_EVENTS:
            return
        self.seen.add((kind, subject))
        if len(self.seen) > MOST_EVENTS:
            kind = "unknown"
        if not self.log:
            return
        try:
            log = posix.open(self.log, posix.O_WRONLY | posix.O_APPEND)
            try:
                posix.write(
                    log, f"{kind}\0{subject}\0{detail}\0".encode("utf-8", "surrogateescape")
                )
            finally:
                posix.close(log)
        except OSError:
            try:  # noqa: SIM105 - contextlib is Python
                posix.unlink(self.log)  # no log is better than one with gaps
            except OSError:
                pass

    # Who asked

    def asker(self, through: tuple[str, ...] | None = None) -> Any:
        """The nearest frame outside this file and the standard library, or those modules."""
        frame: Any = sys._getframe()
        while frame is not None:
            file = frame.f_code.co_filename
            if file != FILE_NAME:
                if through is not None:
                    if _package(frame) not in through:
                        break
                elif not file.startswith(("<frozen", _STDLIB)) or "-packages/" in file:
                    break
            frame = frame.f_back
        return frame

    def is_old_news(self, kind: str, subject: object) -> bool:
        times = self.asked[kind, subject] = self.asked.get((kind, subject), 0) + 1
        return times > MOST_ASKED

    def cased(self, kind: str, frame: Any) -> str:
        own = frame is not None and not frame.f_code.co_filename.startswith(("<f", *self.ignored))
        return kind.upper() if own else kind

    # Files

    def path(self, given: Any) -> str | None:
        """The absolute path, or None if it is none of the user's."""
        if not self.log or isinstance(given, int):
            return None
        name = posix.fspath("." if given is None else given)
        text: str = name.decode(_ENCODING, "surrogateescape") if isinstance(name, bytes) else name
        text = text if text.startswith("/") else f"{posix.getcwd()}/{text}"
        return None if f"{text}/".startswith(self.ignored) or "/<" in text or "\0" in text else text

    def file(self, kind: str, given: Any) -> None:
        if (path := self.path(given)) is None:
            return
        if kind == "write" and self.is_downloading():
            kind = "download"
        kind = self.cased(kind, self.asker())
        if (kind, path) not in self.seen:
            self.tell(kind, path, stamp(path))

    def on_stat(self, given: Any) -> None:
        if (path := self.path(given)) is None:
            return
        frame, asker = self.asker(()), self.asker()
        while frame is not asker and not {frame.f_code.co_name, _package(frame)}.intersection(
            _PASSERS_BY
        ):
            frame = frame.f_back
        if frame is asker and asker is not None:
            self.last_test = (path, asker.f_code, asker.f_lineno)
        self.file("test" if frame is asker else "look", path)

    def is_downloading(self) -> bool:
        frame = self.asker(())
        while frame is not None and not any(w in frame.f_code.co_name for w in _DOWNLOADERS):
            frame = frame.f_back
        answered = _thread() in self.fetching
        self.fetching.discard(_thread())
        return answered or frame is not None

    def on_open(self, path: Any, _mode: Any, flags: int) -> None:
        if flags & posix.O_ACCMODE != posix.O_WRONLY and not flags & (posix.O_TRUNC | posix.O_EXCL):
            self.file("read", path)
        if flags & posix.O_ACCMODE != posix.O_RDONLY:
            self.file("append" if flags & posix.O_APPEND else "write", path)

    def on_list(self, given: Any) -> None:
        caller = self.asker(())
        # The import system lists a folder only to look for names, and those are noted instead.
        name = caller.f_globals.get("__name__", "") if caller else ""
        if ("importlib" in name and "resources" not in name) or name.startswith("pkg_resources"):
            return
        kind = self.cased("list", self.asker())
        if (path := self.path(given)) and (kind, path) not in self.seen:
            try:
                self.tell(kind, path, "/".join(posix.listdir(path)))
            except OSError:
                self.file("look", path)

    def on_glob(self, pattern: Any, *_: Any) -> None:
        if path := self.path(pattern):
            self.tell(self.cased("match", self.asker()), path)

    def on_path_glob(self, folder: Any, pattern: Any) -> None:
        self.on_glob(f"{folder}/{pattern}")

    def on_rename(self, source: Any, target: Any, *_: Any) -> None:
        old = self.path(source)
        fetched = any((kind, old) in self.seen for kind in ("download", "DOWNLOAD"))
        self.file("download" if fetched else "write", target)
        self.file("remove", source)

    def on_remove(self, path: Any, dir_fd: int | None = None) -> None:
        if dir_fd in (None, -1):
            self.file("remove", path)

    def on_chdir(self, _path: Any) -> None:
        self.asked.clear()  # relative paths now mean something else

    def on_mkdir(self, path: Any, *_: Any) -> None:
        tested, code, line = self.last_test
        asker = self.asker()
        # `if not exists(folder): makedirs(folder)` decides nothing else.
        at_once = asker is not None and asker.f_code is code and 0 <= asker.f_lineno - line <= 1
        self.file("ensure" if at_once and tested == self.path(path) else "mkdir", path)

    def on_load(self, path: Any) -> None:
        self.file("read", path)

    def on_import(self, _name: str, path: str | None, *_: Any) -> None:
        if path:  # an extension module
            self.file("read", path)

    def on_request(self, _connection: Any, data: Any) -> None:
        if isinstance(data, bytes) and data.startswith(b"GET "):
            self.fetching.add(_thread())

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        """As a finder: note the search. The package under test comes from its install alone."""
        try:
            folders = [
                f for entry in (sys.path if path is None else path) if (f := self.path(entry))
            ]
        except (OSError, TypeError):
            folders = []
        for folder in folders:
            self.tell("modules", folder)
        if folders:
            self.tell("module", name.rpartition(".")[2])
        if name in _SPAWNERS and not self.reaches_children:
            self.tell("unknown", name)
        if name not in self.pinned:
            return None
        self.tell("package", name)
        return sys.modules["_frozen_importlib_external"].PathFinder.find_spec(name, [self.site])

    # Other programs

    def on_popen(self, program: Any, words: Any, _cwd: Any, variables: Any) -> None:
        self.on_exec(program, words, variables)

    def on_exec(self, program: Any, words: Any, variables: Any) -> None:
        if self.cased("spawn", self.asker(_LAUNCHERS)).islower():
            return
        name, scripts = posix.fspath(program), sys.executable.rpartition("/")[0]
        is_ours = name.startswith(f"{scripts}/") or (
            "/" not in name and posix.access(f"{scripts}/{name}", posix.X_OK)
        )
        told = variables is None or VARIABLE in variables
        if not (is_ours and told and self.reaches_children and "-S" not in words):
            self.tell("unknown", name)

    def on_system(self, _command: Any) -> None:
        self.on_exec("/bin/sh", (), None)

    # Variables

    def encode(self, name: str, errors: str = "strict") -> tuple[bytes, int]:
        key = name.encode(_ENCODING, errors)
        if self.listed_keys.get(key) is name or self.is_old_news("variable", name):
            return key, len(name)  # the first is a copy of them all, which `decode` has noted
        is_set = sys._getframe(2).f_code.co_name in ("__setitem__", "__delitem__")
        if not (is_set or "\0" in name):
            self.tell(self.cased("variable", self.asker()), name)
        return key, len(name)

    def decode(self, data: Any, errors: str = "strict") -> tuple[str, int]:
        key, asker = bytes(data), self.asker()
        if _package(asker) not in _PASS_VARIABLES_ON:
            self.tell("variables", "")
        return self.listed_keys.setdefault(key, key.decode(_ENCODING, errors)), len(key)

    def binary_key(self, check: Any, key: bytes) -> Any:
        self.encode(check(key).decode(_ENCODING, "surrogateescape"), "surrogateescape")
        return key

    def handle(self, handler: Any, args: tuple[Any, ...]) -> None:
        if _thread() in self.busy:
            return
        self.busy.add(_thread())
        try:
            handler(*args)
        except (OSError, TypeError, ValueError):
            pass  # the call itself is about to say what is wrong with its arguments
        finally:
            self.busy.discard(_thread())


def stamp(path: str) -> str:
    """What is there: nothing, a folder, something special, or a file's size and time."""
    try:
        status = posix.stat(path)
    except OSError:
        return ""
    kind = status.st_mode & 0o170000
    if kind == 0o100000:
        return f"{status.st_size} {status.st_mtime_ns}"
    return "folder" if kind == 0o040000 else "special"


def _package(frame: Any) -> str:
    return "" if frame is None else str(frame.f_globals.get("__name__", "?")).partition(".")[0]


_thread = sys.modules["_thread"].get_ident


class _StandIn(_functools.partial):  # type: ignore[misc]
    """Like the function of `os` that it replaces, it pickles by name and never becomes a method."""

    __module__ = "os"

    def __reduce__(self) -> str:
        return str(self.__name__)


def _watch_files(watcher: Watcher) -> None:
    handlers = {
        "open": watcher.on_open,
        "import": watcher.on_import,
        "glob.glob": watcher.on_glob,
        "os.mkdir": watcher.on_mkdir,
        "os.rename": watcher.on_rename,
        "os.chdir": watcher.on_chdir,
        **dict.fromkeys(("os.remove", "os.rmdir", "shutil.rmtree"), watcher.on_remove),
        "os.system": watcher.on_system,
        "subprocess.Popen": watcher.on_popen,
        "http.client.send": watcher.on_request,
        **dict.fromkeys(("os.listdir", "os.scandir"), watcher.on_list),
        **dict.fromkeys(("os.exec", "os.posix_spawn"), watcher.on_exec),
        **dict.fromkeys(("ctypes.dlopen", "sqlite3.connect"), watcher.on_load),
        **dict.fromkeys(("pathlib.Path.glob", "pathlib.Path.rglob"), watcher.on_path_glob),
    }

    def hear(event: str, args: tuple[Any, ...]) -> None:
        if event in handlers:
            watcher.handle(handlers[event], args)

    def look(original: Any, *args: Any, **options: Any) -> Any:
        is_old = args and type(args[0]) is str and watcher.is_old_news("look", args[0])
        if args and not is_old and options.get("dir_fd") is None:
            watcher.handle(watcher.on_stat, args[:1])
        return original(*args, **options)

    sys.addaudithook(hear)
    sys.meta_path.insert(0, watcher)
    for name in ("stat", "lstat", "access"):  # these raise no audit event
        original = getattr(os, name)
        wrapped = _StandIn(look, original)
        wrapped.__name__ = wrapped.__qualname__ = name
        setattr(os, name, wrapped)
        for kind in ("dir_fd", "fd", "follow_symlinks", "effective_ids"):
            if original in getattr(os, f"supports_{kind}"):
                getattr(os, f"supports_{kind}").add(wrapped)


def _watch_variables(watcher: Watcher) -> None:
    codec = codecs.CodecInfo(watcher.encode, watcher.decode, name=STARTED_BY_SITE[1:])
    codecs.register({codec.name: codec}.get)
    environ: Any = os.environ
    cell = type(environ.encodekey.__closure__[0])(codec.name)
    for name in ("encodekey", "decodekey"):
        old = getattr(environ, name)
        setattr(environ, name, type(old)(old.__code__, old.__globals__, closure=(cell,)))
    binary: Any = os.environb
    binary.encodekey = _functools.partial(watcher.binary_key, binary.encodekey)


def _disguised(code: CodeType) -> CodeType:
    inner = tuple(_disguised(c) if isinstance(c, type(code)) else c for c in code.co_consts)
    return code.replace(co_filename=FILE_NAME, co_consts=inner)


def install() -> Watcher:
    """This process's watcher. Until it begins, it only remembers the variables that are read."""
    for finder in sys.meta_path:
        if hasattr(finder, "listed_keys"):
            return finder  # type: ignore[return-value]
    for function in (*vars(Watcher).values(), stamp, _package, _watch_files):
        if hasattr(function, "__code__"):
            function.__code__ = _disguised(function.__code__)
    watcher = Watcher()
    _watch_files(watcher)
    _watch_variables(watcher)
    return watcher


if __name__ == STARTED_BY_SITE:
    install().begin(os.environ[VARIABLE])
