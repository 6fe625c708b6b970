import pytest

from standins.repo import History


@pytest.fixture
def project(site):
    """Makes the working folder a repository with these files, and publishes one torch."""

    def begin(files, torch=True):
        if torch:
            site.release("2.9.0")
        history = History(site.folder, files)
        history.tag("v1")
        return history

    return begin
