"""Under `--patch`, each build is followed by itself with the patch."""

from collections.abc import Iterator, Sequence

from torchbisect.builds.patching import UserPatch
from torchbisect.investigate.edits import Patched
from torchbisect.investigate.lab import Lab, Trial
from torchbisect.model.builds import Build
from torchbisect.model.plans import Plan


def side_by_side(
    lab: Lab, plan: Plan, builds: Sequence[Build], patch: UserPatch
) -> Iterator[Build]:
    for build in builds:
        yield build
        if not build.unavailable:
            yield lab.realise(plan.jobs[0], Trial(build, (Patched(patch),))).build
