"""Variants such as cpu, cu130 and rocm7.2: which device each serves, and which one to take."""

import re
from collections.abc import Callable, Iterable

from torchbisect.model.errors import UsageError

_DEVICES = {"cpu": "cpu", "cuda": r"cu\d+", "rocm": r"rocm\d+(?:\.\d+)*", "xpu": "xpu"}
# Tried only when an index's front page names no variant.
GUESSES = (
    *("cu118", "cu121", "cu124", "cu126", "cu128", "cu129", "cu130", "cu132"),
    *("rocm6.1", "rocm6.2", "rocm6.2.4", "rocm6.3", "rocm6.4", "rocm7.0", "rocm7.1", "rocm7.2"),
)


def device_of(variant: str | None) -> str | None:
    matches = (name for name, shape in _DEVICES.items() if re.fullmatch(shape, variant or ""))
    return next(matches, None)


def checked(variant: str | None) -> str | None:
    """The variant, if it is safe as part of a URL. Raises UsageError if not."""
    if variant is not None and not re.fullmatch(r"[a-z0-9]+(?:\.[a-z0-9]+)*", variant):
        raise UsageError(f"--variant must look like cpu, cu130 or rocm7.2, not {variant[:40]!r}.")
    return variant


def ordered(variants: Iterable[str]) -> list[str]:
    return sorted(set(variants), key=lambda v: ([int(n) for n in re.findall(r"\d+", v)], v))


def suiting(device: str, variants: Iterable[str | None]) -> list[str]:
    """The variants that suit a device: its own, if there are any.

    Else none if there are unlabelled wheels, which are then used; else any that may run on it.
    """
    present = set(variants)
    named = ordered(variant for variant in present if variant)
    own = [variant for variant in named if device_of(variant) == device]
    if own or None in present:
        return own
    return [variant for variant in named if device == "cpu" or device_of(variant) is None]


def choose(variants: list[str], merit: Callable[[str], tuple[int, ...]]) -> str | None:
    """The middle one of the variants with the highest merit.

    The oldest lacks new GPUs, and the newest needs a new driver.
    """
    merits = {variant: merit(variant) for variant in variants}
    top = [variant for variant in variants if merits[variant] == max(merits.values())]
    return top[(len(top) - 1) // 2] if top else None
