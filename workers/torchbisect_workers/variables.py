"""The environment variables that a probe sees."""

import os
import re
import socket
from collections.abc import Iterable, Mapping, Sequence
from itertools import takewhile
from pathlib import Path

from torchbisect_workers.redact import looks_secret

_WITHHELD_PREFIXES = ("PYTHON", "RAY_", "TORCHBISECT_", "BISECT_", "TORCHELASTIC_", "PET_", "SPT_")
_WITHHELD = frozenset(
    {
        *("VIRTUAL_ENV", "VIRTUAL_ENV_PROMPT", "__PYVENV_LAUNCHER__", "_", "PWD", "OLDPWD"),
        *("RANK", "LOCAL_RANK", "GROUP_RANK", "ROLE_RANK", "ROLE_NAME", "MASTER_ADDR"),
        *("MASTER_PORT", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE", "ROLE_WORLD_SIZE"),
        *("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TORCH_EXTENSIONS_DIR"),
        "PYTEST_CURRENT_TEST",  # with it, a probe's suite would be taken for a part of one test
        # With these, a repro could write the job's summary or its later steps' variables.
        *("GITHUB_ENV", "GITHUB_PATH", "GITHUB_OUTPUT", "GITHUB_STATE", "GITHUB_STEP_SUMMARY"),
    }
)
_INCIDENTAL = re.compile(
    r"PATH|HOME|USER|LOGNAME|SHELL|SHLVL|TERM|TMPDIR|HOSTNAME|COLUMNS|LINES|XDG_.*|SSH_.*"
    r"|.*_VISIBLE_DEVICES"
)
VISIBLE_DEVICES = {
    "cuda": "CUDA_VISIBLE_DEVICES",
    "rocm": "HIP_VISIBLE_DEVICES",
    "xpu": "ZE_AFFINITY_MASK",
    "hpu": "HABANA_VISIBLE_MODULES",
}


def is_inherited(name: str, value: str) -> bool:
    if name == "PYTHONHASHSEED":
        return True
    withheld = name in _WITHHELD or name.startswith(_WITHHELD_PREFIXES)
    return not withheld and not looks_secret(name, value)


def is_incidental(name: str) -> bool:
    """Whether it describes the login or the terminal, which many libraries look at in passing."""
    return _INCIDENTAL.fullmatch(name) is not None


def base_variables(
    shell: Mapping[str, str], environment: Path, bin_folder: Path, kept: Path
) -> dict[str, str]:
    """The variables that every probe in one environment starts from.

    `kept` is a folder that outlives the probe.
    """
    variables = {name: value for name, value in shell.items() if is_inherited(name, value)}
    variables.setdefault("OMP_NUM_THREADS", "1")
    variables.update(
        PATH=os.pathsep.join([str(bin_folder), shell.get("PATH", os.defpath)]),
        PYTHONNOUSERSITE="1",
        PYTHONUNBUFFERED="1",
        PYTHONFAULTHANDLER="1",
        PYTHON_COLORS="0",
        TORCH_EXTENSIONS_DIR=str(kept / "extensions"),
    )
    if (environment / "pyvenv.cfg").exists():
        variables["VIRTUAL_ENV"] = str(environment)
    return variables


def with_import_folders(variables: Mapping[str, str], folders: Iterable[str]) -> dict[str, str]:
    """PYTHONPATH with these at its end, if there are any."""
    path = os.pathsep.join(filter(None, dict.fromkeys([variables.get("PYTHONPATH"), *folders])))
    return {"PYTHONPATH": path} if path else {}


def in_order(ids: Iterable[object]) -> list[str]:
    """Accelerators' IDs, lowest first. Ray's order varies, and would move ranks among them."""
    return sorted(map(str, ids), key=lambda id: (len(id), id))


def allowed_devices(device: str, present: int, shell: Mapping[str, str]) -> tuple[str, ...]:
    """The IDs of the accelerators that the shell's variables leave, as a probe names them."""

    def listed(name: str) -> tuple[str, ...]:
        ids = (id.strip() for id in shell[name].split(","))
        return tuple(takewhile(lambda id: id not in ("", "-1", "NoDevFiles"), ids))

    names = [VISIBLE_DEVICES.get(device, "")]
    if device == "rocm" and "ROCR_VISIBLE_DEVICES" in shell:
        present = len(listed("ROCR_VISIBLE_DEVICES"))  # HIP counts from 0 among those
    elif device == "rocm":
        names.append("CUDA_VISIBLE_DEVICES")
    name = next((name for name in names if name in shell), None)
    return listed(name) if name else tuple(map(str, range(present)))


def own_libraries(variables: Mapping[str, str], site_packages: Path) -> dict[str, str]:
    """LD_LIBRARY_PATH, led by each folder of the wheels whose libraries it would replace.

    It beats the wheels' own search path. What they lack, such as the driver and a site's network
    plugins, is still found in it.
    """
    if not (inherited := variables.get("LD_LIBRARY_PATH")):
        return {}
    theirs = {name for folder in inherited.split(os.pathsep) for name in _libraries(Path(folder))}
    folders = sorted([*site_packages.glob("*/lib"), *site_packages.glob("*/*/lib")])
    shadowed = (str(folder) for folder in folders if theirs & _libraries(folder))
    return {"LD_LIBRARY_PATH": os.pathsep.join([*shadowed, inherited])}


def _libraries(folder: Path) -> set[str]:
    try:
        return {name for name in os.listdir(folder) if re.search(r"\.so(\.|$)", name)}
    except OSError:
        return set()


def device_variables(device: str, assigned: Sequence[str]) -> dict[str, str]:
    """The variables that show a probe only its own accelerators.

    Ray would show a CPU task all of them.
    """
    if device == "cpu":
        return {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}
    return {VISIBLE_DEVICES[device]: ",".join(assigned)}


def loopback_variables() -> dict[str, str]:
    names = [name for _, name in socket.if_nameindex()]
    return {"GLOO_SOCKET_IFNAME": "lo"} if "lo" in names else {}


def cache_variables(scratch: Path) -> dict[str, str]:
    # Inductor's cache key ignores the native libraries, so nothing may be shared between builds.
    return {
        "TORCHINDUCTOR_CACHE_DIR": str(scratch / "inductor"),
        "TRITON_CACHE_DIR": str(scratch / "triton"),
    }
