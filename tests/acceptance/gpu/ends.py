"""The ways in which a job on a GPU ends. BISECT_END picks one."""

import os

import torch
import torch.distributed as dist

END, DEVICE = os.environ["BISECT_END"], os.environ["BISECT_DEVICE"]
x = torch.ones(8, device=DEVICE)
if END == "nccl":
    dist.init_process_group("nccl")
    dist.all_reduce(x)
    dist.destroy_process_group()
elif END == "triton":
    torch.testing.assert_close(torch.compile(lambda x: x.sin() + 1)(x), x.sin() + 1)
elif END == "loader":
    batches = torch.utils.data.DataLoader(torch.ones(4, 8), num_workers=2, pin_memory=True)
    assert all(batch.is_pinned() for batch in batches)
elif END == "memory":
    torch.empty(1 << 40, device=DEVICE)
elif END == "index":
    x = x[torch.tensor([9], device=DEVICE)]
elif END == "hang":
    torch.cuda._sleep(10**11)  # cycles, or about a minute
print(x.sum().item())
