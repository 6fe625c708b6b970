import pytest

from standins.cluster import Cluster
from standins.site import Site


@pytest.fixture(scope="session")
def shared_ray(tmp_path_factory):
    """Joining a Ray is several times quicker than starting one for each command."""
    with Cluster(tmp_path_factory.mktemp("ray")) as cluster:
        cluster.add_node()
        yield cluster


@pytest.fixture
def site(tmp_path, shared_ray):
    """Probes run on the shared Ray's node, which has a cache of its own."""
    with Site(tmp_path, shared_ray.variables) as site:
        yield site


@pytest.fixture
def laptop(tmp_path):
    """No cluster: a command that must run a probe starts an embedded Ray."""
    with Site(tmp_path) as site:
        yield site
