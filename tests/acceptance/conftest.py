import json
import os
import shlex
import subprocess
import sys

import pytest


@pytest.fixture
def tool(tmp_path):
    """Runs a command on real releases, with no nightlies or repository, and gives its JSON."""

    def run(words, code, cwd=tmp_path):
        alone = ("--torch-repo", "none", "--nightly-index", "none", "--json")
        command = [sys.executable, "-m", "torchbisect", *shlex.split(words), *alone]
        variables = os.environ | {"TORCHBISECT_HOME": str(tmp_path / "home")}
        done = subprocess.run(command, cwd=cwd, env=variables, capture_output=True, text=True)
        assert done.returncode == code, done.stderr[-4000:]
        return json.loads(done.stdout)

    return run
