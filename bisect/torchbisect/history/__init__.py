"""The builds of torch that exist, and what a BUILD names."""

from torchbisect.history.catalog import IndexCatalog
from torchbisect.history.checks import check_indexes
from torchbisect.history.companions import package_releases
from torchbisect.history.local import target_of
from torchbisect.history.urls import usual_index

__all__ = ["IndexCatalog", "check_indexes", "package_releases", "target_of", "usual_index"]
