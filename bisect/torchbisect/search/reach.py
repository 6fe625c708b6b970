"""A search outward from one end, over builds that stop giving evidence somewhere on the way."""

from collections.abc import Callable


def turn_within_reach(size: int, differs: Callable[[int], bool | None]) -> tuple[int, int] | None:
    """A build that is like build 0 and a later one that is not, or None if there is none in reach.

    `differs` gives None for no evidence, as it would for the last build.
    """
    near, far = 0, size - 1
    while far - near > 1:
        middle = (near + far) // 2
        answer = differs(middle)
        if answer:
            return near, middle
        near, far = (near, middle) if answer is None else (middle, far)
    return None
