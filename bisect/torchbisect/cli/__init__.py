"""The command line. A command imports what it uses only when it runs."""

import io
import os
import signal
import sys
from typing import TYPE_CHECKING, NoReturn, TextIO

from torchbisect.model.errors import InfraError, UsageError

USAGE, INFRASTRUCTURE, INTERRUPTED = 2, 3, 130

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer


def main() -> NoReturn:
    (sys.stdout, results), (sys.stderr, _) = map(_forgiving, (sys.stdout, sys.stderr))
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:  # `nohup` keeps its say
            signal.signal(number, signal.default_int_handler)
    code = _exit_code(sys.argv[1:])
    sys.exit(128 + signal.SIGPIPE if results.has_lost_output and code < USAGE else code)


def _exit_code(argv: list[str]) -> int:
    try:
        from torchbisect.cli.app import dispatch

        code = dispatch(argv)
        sys.stdout.flush()
        return code
    except UsageError as error:
        return _complain(str(error), USAGE)
    except InfraError as error:
        return _complain(str(error), INFRASTRUCTURE)
    except KeyboardInterrupt:
        return INTERRUPTED
    except OSError as error:
        return _complain(str(error), INFRASTRUCTURE)
    except Exception:
        import traceback

        # Python's own exit code, 1, would read as a verdict.
        return _complain(f"a fault in torchbisect itself\n{traceback.format_exc()}", INFRASTRUCTURE)


def _complain(text: str, code: int) -> int:
    from torchbisect.model.text import plain

    print(f"error: {plain(text)}", file=sys.stderr)
    return code


class _Outlet(io.FileIO):
    """A stream whose reader may go away, as `head` does. It then drops what it is given.

    Click and Rich would exit with 1, which is a verdict.
    """

    has_lost_output = False

    def write(self, data: "ReadableBuffer", /) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            self.has_lost_output = True
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.fileno())
            return super().write(data)


def _forgiving(stream: TextIO | None) -> tuple[TextIO, _Outlet]:
    """The stream again, as one that neither a closed pipe nor an odd character can make fail."""
    # Python leaves a stream None if its descriptor was closed.
    outlet = _Outlet(stream.fileno(), "w", closefd=False) if stream else _Outlet(os.devnull, "w")
    buffered = io.BufferedWriter(outlet)
    return io.TextIOWrapper(
        buffered, stream.encoding if stream else None, "backslashreplace", line_buffering=True
    ), outlet
