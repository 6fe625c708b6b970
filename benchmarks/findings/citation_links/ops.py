"""Memory-light autograd functions."""

import torch


class _Affinity(torch.autograd.Function):
    # Keeps only the operands; the n x m result is recomputed in backward.
    @staticmethod
    def forward(ctx, left, right, scale):
        ctx.save_for_backward(left, right)
        ctx.scale = scale
        return torch.tanh(left @ right.t() * scale)

    @staticmethod
    def backward(ctx, grad):
        left, right = ctx.saved_tensors
        out = torch.tanh(left @ right.t() * ctx.scale)
        inner = grad * (1 - out * out) * ctx.scale
        return inner @ right, inner.t() @ left, None


class _ReverseGrad(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, strength):
        ctx.strength = strength
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return -ctx.strength * grad, None


def affinity(queries, keys=None):
    if keys is None:
        keys = queries
    return _Affinity.apply(queries, keys, queries.shape[-1] ** -0.5)


def reverse_grad(x, strength=1.0):
    return _ReverseGrad.apply(x, strength)
