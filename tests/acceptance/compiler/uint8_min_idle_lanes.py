"""The compiled minimum of a uint8 tensor with no zeros must be its smallest element.

Source: pytorch/pytorch#191499
"""

import torch


def darkest(pixels):
    return pixels.amin()


pixels = torch.arange(40, 64, dtype=torch.uint8)
got = torch.compile(darkest)(pixels).item()
assert got == 40, f"minimum of 40..63 came out as {got}"
