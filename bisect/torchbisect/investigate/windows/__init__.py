"""The builds that a search starts with: published ones, torch's commits, or another package's."""

from torchbisect.investigate.context import Context
from torchbisect.investigate.windows.commits import commit_window
from torchbisect.investigate.windows.package import package_window
from torchbisect.model.builds import Window
from torchbisect.model.plans import Repro


def first_window(context: Context, repro: Repro, good: str | None, bad: str | None) -> Window:
    """The builds from one end to the other. An end that is None is left open."""
    context.repositories.check_paths()
    if context.options.package:
        return package_window(context, repro, good, bad)
    listed = context.catalog.window(good, bad, repro.good)
    has_commits = any(build.kind == "commit" for build in listed.builds)
    return commit_window(context, listed) if has_commits else listed
