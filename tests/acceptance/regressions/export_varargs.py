"""Export and decompose a module that takes *args, with one dynamic dimension."""

import torch


class Product(torch.nn.Module):
    def forward(self, *args):
        left, right = args
        return left @ right


inputs = (torch.ones(4, 6), torch.ones(6, 5))
inner = torch.export.Dim("inner")
program = torch.export.export(Product(), inputs, dynamic_shapes={"args": ({1: inner}, {0: inner})})
program = program.run_decompositions()
left, right = torch.ones(4, 3), torch.ones(3, 5)
torch.testing.assert_close(program.module()(left, right), left @ right)
