"""Fine-tune a small vision transformer with DDP or FSDP2, evaluating after the second step.

Axes: dp, dp_shard, accum, ckpt (0 or 1), dropout, dtype (fp32 or bf16) and bug.
"""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

ACCUM = int(os.environ.get("BISECT_ACCUM", "1"))
CKPT = os.environ.get("BISECT_CKPT") == "1"
DROPOUT = float(os.environ.get("BISECT_DROPOUT", "0"))
BF16 = os.environ.get("BISECT_DTYPE", "fp32") == "bf16"
BUG = os.environ.get("BISECT_BUG", "")
RANK, WORLD = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
WIDTH, HEADS, CLASSES, BATCH = 32, 4, 10, 16
NO_DECAY = {"cls_token", "pos_embed"}


class Stem(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, WIDTH, 4, stride=4, bias=False)
        self.norm = nn.BatchNorm2d(WIDTH)
        self.norm.running_var.uniform_(0.25, 0.45)

    def forward(self, images):
        return self.norm(self.conv(images)).flatten(2).transpose(1, 2)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.proj = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.fc1, self.fc2 = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        self.drop = nn.Dropout(DROPOUT)

    def forward(self, x):
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.proj(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        hidden = F.gelu(self.fc1(self.norm2(x)))
        hidden = self.drop(hidden)
        return x + self.fc2(hidden)


class VisionTransformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.cls_token = nn.Parameter(0.2 * torch.randn(1, 1, WIDTH))
        self.pos_embed = nn.Parameter(0.2 * torch.randn(10, WIDTH))
        self.stem = Stem()
        self.blocks = nn.ModuleList(Block() for _ in range(2))
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, images):
        x = torch.cat([self.cls_token.expand(len(images), -1, -1), self.stem(images)], dim=1)
        x = x + self.pos_embed
        for block in self.blocks:
            if CKPT and self.training:
                x = checkpoint(block, x, use_reentrant=False, preserve_rng_state=BUG != "ckpt_rng")
            else:
                x = block(x)
        return self.head(self.norm(x[:, 0]))


def load_pretrained(model):
    torch.manual_seed(21)
    state = VisionTransformer().state_dict()
    if BUG == "load_filter":
        state = {key: value for key, value in state.items() if "proj" not in key}
    model.load_state_dict(state, strict=False)


def parallelize(model):
    if "BISECT_DP_SHARD" in os.environ:
        mesh = init_device_mesh("cpu", (WORLD,))
        for block in model.blocks:
            fully_shard(block, mesh=mesh)
        return fully_shard(model, mesh=mesh)
    if "BISECT_DP" in os.environ:
        if BUG == "ignored_head":
            ignored = ["head.weight", "head.bias"]
            DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ignored)
        return DistributedDataParallel(model)
    return model


def make_optimizer(model):
    decay, no_decay = [], []
    for name, param in model.named_parameters():
        key = name if BUG == "decay_prefix" else name.removeprefix("module.")
        (no_decay if param.ndim < 2 or key in NO_DECAY else decay).append(param)
    groups = [{"params": decay, "weight_decay": 0.1}, {"params": no_decay, "weight_decay": 0.0}]
    return torch.optim.AdamW(groups, lr=3e-3, eps=1e-6)


def make_batch(seed):
    generator = torch.Generator().manual_seed(seed)
    images = torch.randn(BATCH, 3, 12, 12, generator=generator)
    labels = torch.randint(CLASSES, (BATCH,), generator=generator)
    return images.chunk(WORLD)[RANK], labels.chunk(WORLD)[RANK]


def compute_loss(model, images, labels):
    with torch.autocast("cpu", dtype=torch.bfloat16, enabled=BF16):
        logits = model(images)
    return F.cross_entropy(logits.float(), labels, label_smoothing=0.1)


def average(value):
    if WORLD > 1:
        dist.all_reduce(value)
    return value.item() / WORLD


@torch.no_grad()
def evaluate(model, core):
    model.eval()
    loss = average(compute_loss(model, *make_batch(999)))
    model.train()
    if BUG != "thawed_norm":
        core.stem.norm.eval()
    return loss


def main():
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    torch.manual_seed(20)
    core = VisionTransformer()
    load_pretrained(core)
    core.stem.norm.eval()  # The pretrained statistics stay frozen.
    model = parallelize(core)
    optimizer = make_optimizer(model)
    for step in range(1, 5):
        images, labels = make_batch(step)
        total = torch.zeros(())
        for micro in zip(images.chunk(ACCUM), labels.chunk(ACCUM), strict=True):
            loss = compute_loss(model, *micro) / ACCUM
            loss.backward()
            total += loss.detach()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        report = f"step {step} loss {average(total):.6f}"
        if step == 2:
            report += f" eval loss {evaluate(model, core):.6f}"
        if RANK == 0:
            print(report)
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
