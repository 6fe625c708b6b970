import os
import signal
from unittest import mock

import pytest

from standins.cluster import Cluster
from standins.site import Site

# A shell's background job ignores Ctrl-C, and would hand that on to the commands under test.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def _own_variables():
    """Outermost, since `monkeypatch` may restore a site's variable after the site has gone."""
    with mock.patch.dict(os.environ):
        yield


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


def pytest_collection_modifyitems(items):
    """The test on real torch takes minutes, so it starts first and the rest run beside it."""
    items.sort(key=lambda item: item.path.parent.name != "release")
