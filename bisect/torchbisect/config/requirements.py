"""A repro's packages, from its script's PEP 723 block, the config and `--with`."""

import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from torchbisect.config.document import Place, decode, shown
from torchbisect.model.plans import COMPILED_AGAINST_TORCH, Requirement

_BLOCK = re.compile(r"(?m)^# /// script[ \t]*\n((?:#(?: .*)?\n)*?)# ///[ \t]*$")


def parse(text: str, place: Place, index: str | None = None, follow: bool = False) -> Requirement:
    from packaging import requirements, utils  # slow to import, and most repros need none

    try:
        parsed = requirements.Requirement(text)
    except requirements.InvalidRequirement:
        raise place.error(
            f"{shown(text)} is no requirement. Write one package, such as numpy, 'numpy>=2' "
            "or 'name @ URL'."
        ) from None
    if index is not None and not re.fullmatch(r"(https?|file)://\S+", index):
        raise place.error(f"index: {shown(index)} is no URL. Start it with https://.")
    name = utils.canonicalize_name(parsed.name)
    unpinned = not parsed.specifier and not parsed.url
    return Requirement(
        name, str(parsed), index, follow or (name in COMPILED_AGAINST_TORCH and unpinned)
    )


def name_in(line: str) -> str:
    """The normalised name that a requirement begins with."""
    from packaging.utils import canonicalize_name

    return canonicalize_name(re.split(r"[^\w.-]", line, maxsplit=1)[0])


def named(text: str, place: Place, index: str | None = None, follow: bool = False) -> Requirement:
    """A requirement from the config or `--with`.

    A version of torch is refused, because it would be ignored.
    """
    requirement = parse(text, place, index, follow)
    if requirement.name == "torch" and requirement.spec.lower() != "torch":
        raise place.error(
            "torch cannot be pinned as a requirement. Choose builds with --torch, --good or --bad."
        )
    return requirement


def of_script(script: Path, content: bytes | None = None) -> list[Requirement]:
    """Those of its PEP 723 block. `content` stands for the file's own."""
    source = decode(script.read_bytes() if content is None else content)
    block = _BLOCK.search(source)
    if not block:
        return []
    import tomli

    place = Place(str(script), line=source.count("\n", 0, block.start()) + 1)
    try:
        table = tomli.loads("\n".join(line[2:] for line in block[1].split("\n")))
    except tomli.TOMLDecodeError as error:
        raise place.error(f"the `/// script` block is not valid TOML: {error}.") from None
    texts = table.get("dependencies", [])
    if not isinstance(texts, list) or not all(isinstance(text, str) for text in texts):
        raise place.error('`dependencies` must be a list of strings, such as ["numpy"].')
    return [replace(parse(text, place), of_script=True) for text in texts]


def merged(*layers: Iterable[Requirement]) -> tuple[Requirement, ...]:
    """The requirements of all layers, where a later layer replaces an earlier one's package.

    torch is dropped: it is the build, never a requirement.
    """
    result: list[Requirement] = []
    for layer in map(list, layers):
        names = {requirement.name for requirement in layer}
        result = [kept for kept in result if kept.name not in names] + layer
    return tuple(dict.fromkeys(each for each in result if each.name != "torch"))
