"""The builds of torch that exist, and what a BUILD names."""

from torchbisect.builds.catalog import IndexCatalog, wanted_device
from torchbisect.builds.checks import check_indexes
from torchbisect.builds.local import target_of
from torchbisect.builds.reader import usual_index

__all__ = [
    "IndexCatalog",
    "check_indexes",
    "target_of",
    "usual_index",
    "wanted_device",
]
