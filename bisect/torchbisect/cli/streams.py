"""Standard streams whose reader may go away, as `head` does."""

import io
import os
from typing import TYPE_CHECKING, TextIO

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer


class Outlet(io.FileIO):
    """Drops what nobody reads any more. Click and Rich would exit with 1, which is a verdict."""

    has_lost_output = False

    def write(self, data: "ReadableBuffer", /) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            self.has_lost_output = True
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.fileno())
            return super().write(data)


def forgiving(stream: TextIO | None) -> tuple[TextIO, Outlet]:
    """The stream again, as one that neither a closed pipe nor an odd character can make fail."""
    # Python leaves a stream None if its descriptor was closed.
    outlet = Outlet(stream.fileno(), "w", closefd=False) if stream else Outlet(os.devnull, "w")
    buffered = io.BufferedWriter(outlet)
    return io.TextIOWrapper(
        buffered, stream.encoding if stream else None, "backslashreplace", line_buffering=True
    ), outlet
