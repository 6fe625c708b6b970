"""A custom op exports its kernel on first use; the op runs under torch.compile."""

import torch

programs = []


class Kernel(torch.nn.Module):
    def forward(self, x):
        return torch.sin(x) + 1


@torch.library.custom_op("demo::lazy_kernel", mutates_args=())
def lazy_kernel(x: torch.Tensor) -> torch.Tensor:
    if not programs:
        programs.append(torch.export.export(Kernel(), (torch.zeros(x.shape),)))
    return Kernel()(x)


@lazy_kernel.register_fake
def _(x):
    return torch.empty_like(x)


def model(x):
    return lazy_kernel(x) * 2


torch.compile(model, backend="aot_eager", fullgraph=True)(torch.arange(4.0))
ops = [str(n.target) for n in programs[0].graph.nodes if n.op == "call_function"]
assert "aten.sin.default" in ops, f"the exported graph lacks sin: {ops}"
