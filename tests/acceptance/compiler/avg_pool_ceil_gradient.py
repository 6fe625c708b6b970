"""A compiled ceil-mode average pool must give eager's gradient at the ragged edge.

Source: pytorch/pytorch#198119
"""

import torch


def pool(image):
    return torch.nn.functional.avg_pool2d(image, kernel_size=3, stride=2, ceil_mode=True)


def gradient(fn):
    image = torch.linspace(-1, 1, 72).reshape(1, 2, 6, 6).requires_grad_()
    return torch.autograd.grad(fn(image).sum(), image)[0]


torch.testing.assert_close(gradient(torch.compile(pool)), gradient(pool))
