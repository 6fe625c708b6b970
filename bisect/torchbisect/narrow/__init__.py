"""From a release boundary to the nightly, the commit and the file."""

from torchbisect.interfaces import Boundary, Context, Window
from torchbisect.plans import Repro
from torchbisect.records import Build, Finding

__all__ = ["deepen", "runnable", "window"]


def window(context: Context, repro: Repro) -> Window:
    """The builds that a search of this repro starts with."""
    return context.catalog.window(context.options.good, context.options.bad, repro.good)


def runnable(context: Context, repro: Repro, build: Build) -> Build:
    """The same build with something to install, or marked unavailable."""
    return context.catalog.prepare(build)


def deepen(context: Context, boundary: Boundary, finding: Finding) -> Finding:
    """The finding, taken as deep as the options and the evidence allow."""
    return finding
