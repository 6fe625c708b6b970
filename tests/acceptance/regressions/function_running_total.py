"""A custom autograd.Function should give the same gradient compiled as in eager."""

import torch


class ThreeTimes(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        total = torch.zeros_like(x)
        for _ in range(3):
            total += x
        return total

    @staticmethod
    def backward(ctx, grad):
        return grad * 3


def model(x):
    return ThreeTimes.apply(x)


def gradient(fn):
    x = torch.arange(4.0, requires_grad=True)
    fn(x).sum().backward()
    return x.grad


want = gradient(model)
got = gradient(torch.compile(model, backend="aot_eager", fullgraph=True))
assert torch.equal(got, want), f"compiled gradient {got}, eager gradient {want}"
