"""The command line. A command imports what it uses only when it runs."""

import signal
import sys
from typing import NoReturn

from torchbisect.cli.streams import forgiving
from torchbisect.model.errors import InfraError, UsageError

USAGE, INFRASTRUCTURE, INTERRUPTED = 2, 3, 130


def main() -> NoReturn:
    (sys.stdout, results), (sys.stderr, _) = map(forgiving, (sys.stdout, sys.stderr))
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
    from torchbisect.reports.text import plain

    print(f"error: {plain(text)}", file=sys.stderr)
    return code
