"""Failures by which a script never reaches its bug, and the flag that mends each. No I/O."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from torchbisect.failures.signatures.identity import is_generic, is_users
from torchbisect.model.plans import Job
from torchbisect.model.records import Signature

_NO_RANK = re.compile(
    r"environment variable (?:RANK|WORLD_SIZE|MASTER_ADDR|MASTER_PORT) expected, but not set"
    r"|^KeyError: '(?:(?:LOCAL_)?(?:RANK|WORLD_SIZE)|MASTER_ADDR|MASTER_PORT)'"
)
_NO_GPU = re.compile(
    r"Found no NVIDIA driver|Torch not compiled with CUDA|No (?:CUDA|HIP) GPUs are available"
    r"|ProcessGroupNCCL is only supported with GPUs|doesn't have NCCL built in"
    r"|CUDA driver version is insufficient|no CUDA-capable device|'_cuda_\w+'$"
    r"|Cannot access accelerator device when none is available|not linked with support for cuda"
)
WANTS_GPU = re.compile(
    r"(?i)\b(?:cuda|gpus?)\b.{0,20}(?:required|not available|unavailable|not found)"
    r"|(?:requires?|needs?|no) (?:an? |at least \d+ )?(?:cuda|gpus?)\b|assert torch\.cuda\.is_avail"
)
_NO_MODULE = re.compile(r"^ModuleNotFoundError: No module named '(\w+)'")
_NO_ARGUMENTS = re.compile(r"error: the following arguments are required: (.*)")
_OF_TORCH = ("torch", "functorch", "torchgen", "triton")
# Where the name to install is not the name to import
_PACKAGES = {
    "PIL": "pillow",
    "attr": "attrs",
    "bs4": "beautifulsoup4",
    "cv2": "opencv-python-headless",
    "dateutil": "python-dateutil",
    "dotenv": "python-dotenv",
    "hydra": "hydra-core",
    "skimage": "scikit-image",
    "sklearn": "scikit-learn",
    "yaml": "pyyaml",
}


class Remedy(NamedTuple):
    why: str
    flags: tuple[str, ...]
    sign: str  # a regex; in the repro's source it shows that torch did not bring the need


def package_for(module: str) -> str:
    return _PACKAGES.get(module, module)


def remedy_for(job: Job, signatures: Iterable[Signature]) -> Remedy | None:
    """The first one's, if each of these failures has one."""
    found = [_remedy(job, signature) for signature in signatures]
    return found[0] if found and all(found) else None


def _remedy(job: Job, signature: Signature) -> Remedy | None:
    text, script = f"{signature.type}: {signature.message}", job.repro.script
    code = signature.frames[-1].code if signature.frames else ""
    is_unset = "NoneType" in text and re.search(r"""['"](?:LOCAL_)?(?:RANK|WORLD_SIZE)['"]""", code)
    if (is_unset or _NO_RANK.search(text)) and job.ranks is None:
        sign = r"init_process_group|[dD]evice_?[mM]esh|RANK|WORLD_SIZE"
        if script:
            return Remedy(
                "it needs a launcher's RANK, which --ranks N gives", ("--ranks", "2"), sign
            )
        return Remedy("it needs a launcher's RANK: start it with torchrun", (), sign)
    gives_up = signature.kind == "exit" or all(map(is_users, signature.frames))
    if _NO_GPU.search(text) or (gives_up and WANTS_GPU.search(f"{text} {code}")):
        if (origin := job.repro.origin) and origin.on_cpu:
            return Remedy(
                "it uses a GPU in a way that --on-cpu cannot rewrite", (), "(?i)cuda|nccl"
            )
        why = "it needs a GPU and its driver, and --on-cpu runs a copy of a script without them"
        return Remedy(why, ("--on-cpu",) if script else (), "(?i)cuda|nccl")
    if (found := _NO_MODULE.match(text)) and found[1] not in _OF_TORCH:
        importer = [frame for frame in signature.frames if not is_generic(frame)][-1:]
        if any(frame.file.startswith("torch/") for frame in importer):
            return None
        name = package_for(found[1])
        why = (
            f"it imports {found[1]}, and --with {name} installs that, unless it is a file of yours"
        )
        return Remedy(why, ("--with", name), rf"(?:import|from) (?:[\w, ]*, *)?{found[1]}\b")
    if signature.kind == "exit" and (found := _NO_ARGUMENTS.search(text)):
        return Remedy(f"it needs {found[1]}, which you can give after `--`", (), "add_argument")
    if signature.type == "IndexError" and "argv[" in code:
        return Remedy("it needs arguments, which you can give after `--`", (), "argv")
    return None
