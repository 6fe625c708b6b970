"""Compile a module whose forward loops over a layer's parameters."""

import torch
import torch._dynamo

torch._dynamo.config.inline_inbuilt_nn_modules = False


class Penalized(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(3, 3)

    def forward(self, x):
        out = self.layer(x)
        for p in self.layer.parameters():
            out = out + p.sum()
        return out


torch.manual_seed(0)
model = Penalized()
x = torch.ones(2, 3)
torch.testing.assert_close(torch.compile(model, backend="eager")(x), model(x))
