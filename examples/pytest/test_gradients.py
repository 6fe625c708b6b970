import pytest
import torch
from torch.utils.checkpoint import checkpoint

NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize(
    "backend", ["none", "aot_eager", pytest.param("cudagraphs", marks=NEEDS_GPU)]
)
def test_checkpoint(backend):
    torch.manual_seed(0)
    device = "cuda" if backend == "cudagraphs" else "cpu"
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU()).to(device)
    x = torch.randn(4, 8, device=device, requires_grad=True)

    def step(x):
        return checkpoint(model, x, use_reentrant=False).sum()

    loss = (step if backend == "none" else torch.compile(step, backend=backend))(x)
    expected = torch.autograd.grad(model(x).sum(), x)
    torch.testing.assert_close(torch.autograd.grad(loss, x), expected)
