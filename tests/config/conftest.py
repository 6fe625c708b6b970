import subprocess
import textwrap

import pytest

from torchbisect import config
from torchbisect.model.errors import UsageError
from torchbisect.model.options import Selection


class Folder:
    """A user's folder, which starts with an empty a.py."""

    def __init__(self, path):
        self.path = path
        self.write("a.py", "")

    def write(self, name, text):
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).encode())
        return path

    def plans(self, text=None, **selection):
        if text is not None:
            self.write("matrix.yaml", text)
        return config.plan(config.load(None), Selection(**selection))

    def plan(self, repro, **selection):
        """`repro` is the body of the only repro. It starts on line 3."""
        body = textwrap.indent(textwrap.dedent(repro).strip("\n"), "    ")
        [plan] = self.plans(f"repros:\n  r:\n{body}\n", **selection)
        return plan

    def cells(self, repro, **selection):
        return [" ".join(job.cell.values()) for job in self.plan(repro, **selection).jobs]

    def refusal(self, repro, whole=False, **selection):
        with pytest.raises(UsageError) as caught:
            (self.plans if whole else self.plan)(repro, **selection)
        assert "\n" not in str(caught.value)
        return str(caught.value)

    def git(self, *args):
        user = ["-c", "user.name=t", "-c", "user.email=t@example.org"]
        return subprocess.check_output(["git", *user, *args], cwd=self.path, text=True).strip()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    made = Folder(tmp_path / "my project")
    monkeypatch.chdir(made.path)
    return made
