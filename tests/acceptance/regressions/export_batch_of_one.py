"""A program exported for batches of 1 to 16 should accept a batch of 1."""

import torch

GROUPS = 3


class Shift(torch.nn.Module):
    def forward(self, flat, offset):
        rows = flat.view(GROUPS, -1)
        return rows[0] + offset


batch = torch.export.Dim("batch", min=1, max=16)
program = torch.export.export(
    Shift(),
    (torch.ones(GROUPS * 6), torch.ones(6)),
    dynamic_shapes=({0: GROUPS * batch}, {0: batch}),
).module()
for size in (2, 1):
    inputs = (torch.arange(float(GROUPS * size)), torch.ones(size))
    torch.testing.assert_close(program(*inputs), Shift()(*inputs))
