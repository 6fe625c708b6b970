import torch
import torch.nn.functional as F
from torch import Tensor, nn

from captioner.config import Corpus, Model


class Rotary(nn.Module):
    """Rotary embedding over time, row and column."""

    def __init__(self, head_dim: int, max_position: int, theta: float) -> None:
        super().__init__()
        rates = theta ** -(torch.arange(0, head_dim, 2) / head_dim)
        self.register_buffer(
            "angles", torch.outer(torch.arange(max_position), rates), persistent=False
        )

    def forward(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        per_axis = self.angles[positions.transpose(0, 1)]
        mixed = per_axis[0].clone()
        for axis in range(1, per_axis.size(0)):
            mixed[..., axis::3] = per_axis[axis, ..., axis::3]
        return mixed.cos()[:, None], mixed.sin()[:, None]


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = x.chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)


class Block(nn.Module):
    def __init__(self, spec: Model) -> None:
        super().__init__()
        self.heads = spec.heads
        self.norm = nn.RMSNorm(spec.width)
        self.qkv = nn.Linear(spec.width, 3 * spec.width, bias=False)
        self.out = nn.Linear(spec.width, spec.width, bias=False)
        self.mlp = nn.Sequential(
            nn.Linear(spec.width, 2 * spec.width), nn.ReLU(), nn.Linear(2 * spec.width, spec.width)
        )

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        normed = self.norm(x)
        q, k, v = self.qkv(normed).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        seen = F.scaled_dot_product_attention(
            rotate(q, cos, sin), rotate(k, cos, sin), v, is_causal=True
        )
        return x + self.out(seen.transpose(1, 2).flatten(2)) + self.mlp(normed)


class Captioner(nn.Module):
    def __init__(self, spec: Model, corpus: Corpus) -> None:
        super().__init__()
        self.project = nn.Linear(corpus.patch_dim, spec.width)
        self.embed = nn.Embedding(corpus.vocab, spec.width)
        self.rotary = Rotary(spec.head_dim, spec.max_position, spec.theta)
        self.blocks = nn.ModuleList(Block(spec) for _ in range(spec.layers))
        self.head = nn.Linear(spec.width, corpus.vocab)

    def forward(self, patches: Tensor, tokens: Tensor, positions: Tensor) -> Tensor:
        x = torch.cat([self.project(patches), self.embed(tokens)], dim=1)
        cos, sin = self.rotary(positions)
        for block in self.blocks:
            x = block(x, cos, sin)
        return self.head(x[:, patches.size(1) :])

    @torch.no_grad()
    def greedy(self, patches: Tensor, first: Tensor, positions: Tensor) -> Tensor:
        tokens = first[:, None]
        while (used := patches.size(1) + tokens.size(1)) <= positions.size(-1):
            logits = self(patches, tokens, positions[..., :used])
            tokens = torch.cat([tokens, logits[:, -1:].argmax(-1)], dim=1)
        return tokens
