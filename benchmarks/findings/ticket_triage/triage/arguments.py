from dataclasses import dataclass, field


@dataclass
class ModelArguments:
    hidden_size: int = field(default=64, metadata={"help": "Width of the decoder."})
    num_layers: int = field(default=2, metadata={"help": "Number of decoder layers."})
    num_heads: int = field(default=4, metadata={"help": "Attention heads per layer."})
    adapter_rank: int = field(default=8, metadata={"help": "0 trains every weight."})
    adapter_alpha: float = field(default=8.0, metadata={"help": "Scale of the adapters."})
    adapter_targets: list[str] = field(default_factory=lambda: ["q_proj"])
    merge_adapters: bool = field(default=False, metadata={"help": "Fold adapters in at the end."})


@dataclass
class DataArguments:
    train_file: str = field(default="data/tickets.jsonl")
    max_length: int = field(default=32)
    eval_fraction: float = field(default=0.1)
    max_samples: int | None = field(default=None)

    def __post_init__(self):
        if not self.train_file.endswith(".jsonl"):
            raise ValueError("`train_file` should be a JSON Lines file.")
