import torch
from torch import nn
from transformers import LlamaConfig, LlamaForSequenceClassification

from .tickets import PAD


class LowRankLinear(nn.Module):
    def __init__(self, base, rank, alpha):
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, rank, bias=False)
        self.up = nn.Linear(rank, base.out_features, bias=False)
        self.scale = alpha / rank
        nn.init.zeros_(self.up.weight)

    def forward(self, hidden_states):
        return self.base(hidden_states) + self.up(self.down(hidden_states)) * self.scale

    @torch.no_grad()
    def merged(self):
        self.base.weight += self.up.weight @ self.down.weight * self.scale
        return self.base


def build_model(args, vocab_size, queues):
    config = LlamaConfig(
        vocab_size=vocab_size,
        hidden_size=args.hidden_size,
        intermediate_size=2 * args.hidden_size,
        num_hidden_layers=args.num_layers,
        num_attention_heads=args.num_heads,
        max_position_embeddings=64,
        pad_token_id=PAD,
        id2label=dict(enumerate(queues)),
        use_cache=False,
    )
    model = LlamaForSequenceClassification(config)
    if args.adapter_rank:
        model.model.requires_grad_(False)
        for parent in list(model.modules()):
            for name, child in list(parent.named_children()):
                if name in args.adapter_targets:
                    setattr(
                        parent, name, LowRankLinear(child, args.adapter_rank, args.adapter_alpha)
                    )
    return model


def merge_adapters(model):
    for parent in list(model.modules()):
        for name, child in list(parent.named_children()):
            if isinstance(child, LowRankLinear):
                setattr(parent, name, child.merged())
