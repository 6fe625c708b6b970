"""From a release boundary to the nightly, the commit and the file.

Each entry point imports what it needs, because a fully stored run must start fast.
"""

from torchbisect.model.builds import Build, Window
from torchbisect.model.errors import UsageError
from torchbisect.model.plans import Repro
from torchbisect.model.protocols import Boundary, Context
from torchbisect.model.records import Finding

__all__ = ["deepen", "runnable", "window"]


def window(context: Context, repro: Repro) -> Window:
    """The builds that a search of this repro starts with."""
    from torchbisect.git.open_repository import check_flags

    options = context.options
    check_flags(context)
    if options.package:
        from torchbisect.investigate.levels.package import package_window

        return package_window(context, repro, _held_torch(context, repro))
    listed = context.catalog.window(options.good, options.bad, repro.good)
    if not any(build.kind == "commit" for build in listed.builds):
        return listed
    from torchbisect.builds.revisions import commit_window

    return commit_window(context, listed)


def runnable(context: Context, repro: Repro, build: Build) -> Build:
    """The same build with something to install, or marked unavailable."""
    if build.kind != "commit" or build.wheel or build.unavailable:
        return context.catalog.prepare(build)
    from torchbisect.builds.revisions import runnable_commit

    return runnable_commit(context, build)


def deepen(context: Context, boundary: Boundary, finding: Finding) -> Finding:
    """The finding, taken as deep as the options and the evidence allow."""
    from torchbisect.investigate.levels import descent

    return descent.deepen(context, boundary, finding)


def _held_torch(context: Context, repro: Repro) -> Build:
    options = context.options
    if not options.torch:
        raise UsageError("--package needs --torch BUILD, the torch to hold fixed.")
    if (options.package or "").lower() == "torch":
        raise UsageError("torch is what is searched by default. Leave out --package and --torch.")
    torch = runnable(context, repro, context.catalog.resolve(options.torch))
    if torch.interpreter:
        raise UsageError(
            "--torch: an interpreter is used as it is, so --package cannot change a package in"
            " it. Give a version or a wheel's path."
        )
    if torch.unavailable:
        raise UsageError(f"--torch {options.torch} cannot be used: {torch.unavailable}")
    return torch
