"""Channels: what a build's history is filed under, so that `nightly` keeps one while it moves."""

from collections.abc import Collection
from dataclasses import replace

from torchbisect.model.builds import Build


def channel_of(build: Build) -> str:
    """What a build's history is filed under. Give it as listed: PyPI's CUDA changes by release."""
    channel = f"{build.kind} {build.variant or '-'} {build.device} py{build.python}"
    return f"{channel} {build.patch}" if build.patch else channel


def differ_only_in_variant(channel: str, other: str) -> bool:
    """Whether two channels differ in their variant, and in nothing else."""
    one, another = channel.split(), other.split()
    return one.pop(1) != another.pop(1) and one == another


def channel_of_outcome(build: Build) -> str:
    """The channel of a build that has run, which by then has the variant that PyPI did not list."""
    is_listed = build.wheel is None or build.names_variant
    return channel_of(build if is_listed else replace(build, variant=None))


def without_variant(channel: str) -> str:
    kind, _variant, *rest = channel.split()
    return " ".join([kind, "-", *rest])


def short_names(channels: Collection[str]) -> dict[str, str]:
    """Each channel's kind, with the words that tell it from the others."""
    words = [channel.split() for channel in channels]
    shared = {word for own in words for word in own if all(word in other for other in words)}
    return {
        channel: " ".join(dict.fromkeys([kind, *(w for w in rest if w not in {*shared, "-"})]))
        for channel, (kind, *rest) in zip(channels, words, strict=True)
    }
