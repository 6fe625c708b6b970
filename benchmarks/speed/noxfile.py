"""The baseline for a matrix: a session for each cell, in one uv environment, under torchrun."""

import os
import socket

import nox

nox.options.default_venv_backend = "uv"
SCRIPT = os.environ["BENCH_SCRIPT"]
ENVIRONMENT = os.path.abspath(os.path.join(os.environ["BENCH_ENVDIR"], "install"))


@nox.session(default=False)
def install(session: nox.Session) -> None:
    session.install(f"torch=={os.environ['BENCH_TORCH']}", "numpy", "setuptools")


@nox.session(python=False, allow_parallel=True)
@nox.parametrize("ac", ["none", "full"])
@nox.parametrize("compiler", ["none", "aot_eager"])
@nox.parametrize("ranks", [1, 2, 4])
def cell(session: nox.Session, ranks: int, compiler: str, ac: str) -> None:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    session.run(
        *(f"{ENVIRONMENT}/bin/torchrun", f"--nproc-per-node={ranks}"),
        *("--master-addr=127.0.0.1", f"--master-port={port}", SCRIPT),
        env={
            "BISECT_COMPILE": compiler,
            "BISECT_AC": ac,
            "BISECT_DISPATCH": "patch",
            "GLOO_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
        },
        external=True,
    )
