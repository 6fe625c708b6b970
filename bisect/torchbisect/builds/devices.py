"""The device that the user's choice of builds implies."""

from collections.abc import Sequence

from torchbisect.builds import specs
from torchbisect.builds.indexes import own_variant
from torchbisect.builds.ranges import named_variant
from torchbisect.model.errors import UsageError
from torchbisect.model.options import Settings, Target


def wanted_device(settings: Settings, target: Target, builds: Sequence[str] = ()) -> str:
    """The target's device. `auto` is the CPU if each of the builds can only be a `cpu` one."""
    if target.device != "auto":
        return target.device

    def variant_of(item: specs.Spec | specs.Range) -> str | None:
        if isinstance(item, specs.Local):
            return "cpu" if "+cpu-" in item.path else None
        end = item.last if isinstance(item, specs.Range) else item
        index = settings.nightly_index if specs.is_nightly(end) else settings.index
        return named_variant(item) or target.variant or own_variant(index)

    try:
        items = specs.parse_list(builds or ["latest"])
    except UsageError:
        return "auto"  # the catalog will say what is wrong, with suggestions
    return "cpu" if set(map(variant_of, items)) == {"cpu"} else "auto"
