"""Fine-tune an inverted-residual image classifier with DDP, unfreezing its stem late.

Axes: dp, accum, clip, fused, compile, dtype, bug.
"""

import contextlib
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def option(name, default):
    return type(default)(os.environ.get(f"BISECT_{name.upper()}", default))


BUG = option("bug", "")
GLOBAL_BATCH = 16
NUM_CLASSES = 10
NUM_UPDATES = 4
UNFREEZE_AT = 3


class SwishAutoFn(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        y = (x.float() * torch.sigmoid(x.float())).to(x.dtype)
        ctx.save_for_backward(y if BUG == "swish_saves_output" else x)
        return y

    @staticmethod
    def backward(ctx, grad_output):
        x = ctx.saved_tensors[0].float()
        gate = torch.sigmoid(x)
        return (grad_output * (gate * (1 + x * (1 - gate)))).to(grad_output.dtype)


class Swish(nn.Module):
    def __init__(self):
        super().__init__()
        self.fused = option("fused", 0)

    def forward(self, x):
        if self.fused:
            return SwishAutoFn.apply(x)
        return nn.functional.silu(x)


class SqueezeExcite(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.reduce = nn.Conv2d(channels, channels // 4, 1)
        self.expand = nn.Conv2d(channels // 4, channels, 1)

    def forward(self, x):
        pooled = x.mean((2, 3), keepdim=True)
        return x * self.expand(torch.tanh(self.reduce(pooled))).sigmoid()


class InvertedResidual(nn.Module):
    def __init__(self, in_chs, out_chs, stride):
        super().__init__()
        mid = 2 * in_chs
        self.has_skip = stride == 1 and in_chs == out_chs
        self.conv_pw = nn.Conv2d(in_chs, mid, 1, bias=False)
        self.conv_dw = nn.Conv2d(mid, mid, 3, stride, 1, groups=mid, bias=False)
        self.norm1 = nn.GroupNorm(4, mid)
        self.act = Swish()
        self.se = SqueezeExcite(mid)
        self.conv_pwl = nn.Conv2d(mid, out_chs, 1, bias=False)
        self.norm2 = nn.GroupNorm(4, out_chs)

    def forward(self, x):
        y = self.act(self.norm1(self.conv_dw(self.conv_pw(x))))
        y = self.norm2(self.conv_pwl(self.se(y)))
        return x + y if self.has_skip else y


class ConvNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 16, 3, 2, 1, bias=False), nn.GroupNorm(4, 16), nn.SiLU()
        )
        self.blocks = nn.Sequential(
            InvertedResidual(16, 16, 1), InvertedResidual(16, 24, 2), InvertedResidual(24, 24, 1)
        )
        self.classifier = nn.Linear(24, NUM_CLASSES)

    def forward(self, images):
        return self.classifier(self.blocks(self.stem(images)).mean((2, 3)))


class Trainer:
    def __init__(self, rank, world_size):
        self.rank, self.world_size = rank, world_size
        self.accum = option("accum", 1)
        self.clip = option("clip", 0.0)
        self.amp = option("dtype", "fp32") == "bf16"
        torch.manual_seed(42)
        self.net = ConvNet()
        self.net.stem.requires_grad_(False)
        self.model = self.wrap()
        self.criterion = nn.CrossEntropyLoss(label_smoothing=0.1)
        self.optimizer = torch.optim.SGD(
            self.net.parameters(), lr=0.05, momentum=0.9, weight_decay=1e-4, nesterov=True
        )
        self.scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, T_max=20)

    def wrap(self):
        model = self.net
        if option("compile", 0):
            torch.compiler.reset()  # A cached graph would keep the stem frozen.
            model = torch.compile(model, backend="aot_eager")
        return DistributedDataParallel(model) if self.world_size > 1 else model

    def unfreeze(self):
        self.net.stem.requires_grad_(True)
        if BUG != "unfreeze_after_wrap":
            self.model = self.wrap()

    def backward(self, images, labels, sync):
        local = self.world_size > 1 and not sync
        with self.model.no_sync() if local else contextlib.nullcontext():
            with torch.autocast("cpu", torch.bfloat16, enabled=self.amp):
                loss = self.criterion(self.model(images), labels)
            if BUG == "accum_loss_scale":
                loss.backward()
            else:
                (loss / self.accum).backward()
        return loss.detach() / self.accum

    def update(self, images, labels):
        images = images.chunk(self.world_size)[self.rank].chunk(self.accum)
        labels = labels.chunk(self.world_size)[self.rank].chunk(self.accum)
        self.optimizer.zero_grad()
        total = torch.zeros(())
        for i in range(self.accum):
            last = i == self.accum - 1
            total += self.backward(images[i], labels[i], sync=last)
        if self.clip:
            nn.utils.clip_grad_norm_(self.net.parameters(), self.clip)
        self.optimizer.step()
        for _ in range(self.accum if BUG == "scheduler_per_batch" else 1):
            self.scheduler.step()
        if self.world_size > 1:
            dist.all_reduce(total)
        return total.item() / self.world_size

    def fit(self):
        data = torch.Generator().manual_seed(3)
        templates = torch.randn(NUM_CLASSES, 3, 1, 1, generator=data)
        for step in range(1, NUM_UPDATES + 1):
            if step == UNFREEZE_AT:
                self.unfreeze()
            labels = torch.randint(NUM_CLASSES, (GLOBAL_BATCH,), generator=data)
            images = templates[labels] + torch.randn(GLOBAL_BATCH, 3, 12, 12, generator=data)
            loss = self.update(images, labels)
            if self.rank == 0:
                print(f"Train: [{step}/{NUM_UPDATES}] Loss: {loss:.6f}")


def main():
    if "RANK" not in os.environ:
        Trainer(0, 1).fit()
        return
    dist.init_process_group("gloo")
    Trainer(dist.get_rank(), dist.get_world_size()).fit()
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
