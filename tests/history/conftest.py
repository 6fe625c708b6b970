import pytest

from standins.nights import StoredNights
from standins.site import Site


@pytest.fixture
def nights(tmp_path):
    with Site(tmp_path) as site:
        yield StoredNights(site)
