"""`--torch-repo`: the user's checkout, and the clone that is kept for a URL."""

import shutil

import pytest

from standins.git_server import GitServer
from standins.repo import git
from standins.simulated import World
from torchbisect.git import repository as repository_module
from torchbisect.git.repository import Clone
from torchbisect.investigate.windows import first_window
from torchbisect.model.errors import InfraError, UsageError
from torchbisect.model.plans import Plan
from torchbisect_workers.git import Remote

LOGIN = ("me", "p@ss/word-123")


@pytest.fixture
def world(tmp_path):
    world = World(tmp_path)
    world.before = world.nightly()
    world.filler(5)
    world.bad = world.history.land("Break", {"torch/ops.py": "BUG"})
    world.filler(5)
    world.filler(1, "docs", "rst")
    world.after = world.nightly()
    return world


def culprit(world, repo):
    """As a new command would find it."""
    finding = world.deepen(world.before, world.after, str(repo), depth="commit")
    return finding.culprit.commit if finding.culprit else finding.stop.text


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("flags", [[], ["--filter=blob:none"], ["--mirror"]])
def test_the_users_clone_is_never_changed(world, tmp_path, flags):
    world.history.land("Mend", {"torch/ops.py": "fine"})  # so a partial clone lacks the bad file
    theirs = tmp_path / "their clone"
    git(tmp_path, "clone", *flags, world.history.url, theirs)
    git(theirs, "config", "diff.renames", "copies")
    git(theirs, "config", "log.showSignature", "true")
    (theirs / "README.md").write_text("unsaved work")
    was = contents(theirs)
    assert culprit(world, theirs) == world.bad
    assert world.context(str(theirs)).repositories.torch().find("f" * 40) is None
    assert contents(theirs) == was


def test_a_worktree_and_an_inherited_git_dir(world, tmp_path, monkeypatch):
    git(world.history.path, "worktree", "add", "--detach", tmp_path / "tree")
    monkeypatch.setenv("GIT_DIR", str(tmp_path / "elsewhere"))
    assert culprit(world, tmp_path / "tree") == world.bad


def test_a_url_is_cloned_without_files_and_then_needs_no_network(world):
    with GitServer(world.history.path, LOGIN) as server:
        url = server.url(LOGIN)
        assert culprit(world, url) == world.bad
        assert server.fetches == 2  # the history, then all the files at once
    kept = next(world.folder.glob("cache/repos/*"))
    assert "?" in git(kept, "rev-list", "--objects", "--all", "--missing=print")
    assert not any(b"word-123" in data for data in contents(kept).values())
    assert culprit(world, url) == world.bad


@pytest.mark.parametrize("version", ["2.25.1", "2.30.2"])
def test_an_old_git_works_or_says_which_is_needed(world, tmp_path, monkeypatch, version):
    (tmp_path / "git").write_text(
        f'#!/bin/sh\ntest "$1" = version && echo git version {version} && exit\n'
        f'unset GIT_CONFIG_COUNT\nexec {shutil.which("git")} "$@"\n'
    )
    (tmp_path / "git").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    with GitServer(world.history.path, LOGIN) as server:
        found = culprit(world, server.url(LOGIN))
    assert (world.bad if version == "2.30.2" else "git 2.30 or later is needed") in found


def test_a_kept_clone_catches_up_and_fetches_a_named_branch(world):
    assert culprit(world, world.history.url) == world.bad
    world.before = world.after
    world.behaviour = lambda installed: "after" if installed.has("WORSE") else "before"
    worse = world.history.land("Worse", {"torch/ops.py": "WORSE"})
    world.after = world.nightly()
    assert culprit(world, world.history.url) == worse
    world.history.branch("gh/me/1/head")
    (mine,) = world.filler(branch="gh/me/1/head")
    repository = world.context(world.history.url).repositories.torch()
    assert (repository.find("gh/me/1/head"), repository.find("gh/me/1/head~1")) == (mine, worse)


@pytest.mark.parametrize("login", [None, ("me", "wrong-secret")])
def test_a_refused_login_asks_nothing_and_shows_no_password(world, login):
    with GitServer(world.history.path, LOGIN) as server:
        reason = culprit(world, server.url(login))
    assert f"cannot fetch {server.url()}" in reason
    assert "wrong-secret" not in reason


def test_a_host_that_does_not_answer_is_given_up_and_the_files_are_searched(world, monkeypatch):
    monkeypatch.setattr(repository_module, "ANSWER_SECONDS", 0.3)
    with GitServer(world.history.path) as server:
        server.stalls = True
        finding = world.deepen(world.before, world.after, server.url())
    assert finding.culprit.files == ("torch/ops.py",)
    assert "no answer" in finding.stop.text


def test_a_clone_waits_for_a_long_listing_and_takes_only_release_tags(world, monkeypatch):
    monkeypatch.setattr(repository_module, "ANSWER_SECONDS", 1.5)
    for tag in ("viable/strict/1759343184", "ciflow/trunk/1", "v2.9.0-rc1"):
        world.history.tag(tag, "main")
    with GitServer(world.history.path) as server:
        server.listing_seconds = 1.6
        made = Clone(world.folder / "cache", Remote(server.url()), world)
        made.open()
    tags = made.git.text("tag").split()
    assert "v2.9.0-rc1" in tags and not [tag for tag in tags if "/" in tag]


def test_a_shallow_clone_says_so(world, tmp_path):
    world.history.branch("old", world.history.parent(world.history.parent(world.bad)))
    git(tmp_path, "clone", "--depth=1", "--no-single-branch", world.history.url, "shallow")
    repository = world.context(str(tmp_path / "shallow")).repositories.torch()
    with pytest.raises(InfraError, match="--unshallow"):
        repository.route(repository.find("old"), repository.find("main"))


@pytest.mark.parametrize("ref", ["--all", "^main", "main:README.md", "main..nightly", "a b", ""])
def test_only_a_commit_is_taken_for_one(world, ref):
    for repo in (str(world.history.path), world.history.url):
        assert world.context(repo).repositories.torch().find(ref) is None


@pytest.mark.parametrize("repo", ["no/such/folder", "--depth=1", "htps://me:secret@host/x", "/"])
def test_a_wrong_path_is_reported_before_the_search(world, repo):
    with pytest.raises(UsageError, match="--torch-repo") as caught:
        first_window(world.context(repo), Plan(world.job.repro, (world.job,)), None, None)
    assert "secret" not in str(caught.value)


def test_a_route_from_a_merged_branch_has_every_change(world):
    history = world.history
    history.branch("topic")
    (side,) = world.filler(branch="topic")
    (other,) = world.filler()
    merge = history.commit("Merge", history.files("topic"), merging=[side])
    route = world.context().repositories.torch().route(side, merge)
    assert [(step.sha, step.dropped) for step in route.steps] == [
        (side, True),
        (other, False),
        (merge, False),
    ]
