"""Train torchtitan 0.2.2's Llama debug model with torchtitan's own trainer, on generated text.

It prints the last step's loss, and fails unless the loss fell. On a CPU it first gives torchtitan
the few things that it expects of an accelerator. The world size is dp_shard * cp * tp * pp.

    BISECT_TP=2 BISECT_AC=selective torchrun --nproc-per-node 2 repro_torchtitan.py
"""

from __future__ import annotations

import json
import os
import tempfile
import types
from pathlib import Path
from typing import Any

import torch
import torch._utils
import torch.distributed as dist

import _common as common

WORDS = [f"w{number}" for number in range(29)]
STEPS, TOKENS = 4, 32
DEGREE_FLAGS = {
    "dp_shard": "data_parallel_shard_degree",
    "cp": "context_parallel_degree",
    "tp": "tensor_parallel_degree",
    "pp": "pipeline_parallel_degree",
}


def present_cpu_as_accelerator() -> None:
    """torchtitan asks its device for a name and memory figures, only to log them."""
    torch._utils._get_available_device_type = lambda: "cpu"
    torch.cpu.get_device_name = lambda device: "CPU"
    torch.cpu.get_device_properties = lambda device: types.SimpleNamespace(total_memory=2**30)
    torch.cpu.memory_stats = lambda device: {}
    torch.cpu.current_device = lambda: 0  # it goes to barrier() as a device index
    torch.cpu.reset_peak_memory_stats = torch.cpu.empty_cache = lambda: None


def write_assets(folder: Path) -> None:
    """The wheel has no tokenizer and no data. The text counts in a cycle, so it can be learnt."""
    import tokenizers

    vocabulary = {word: index for index, word in enumerate(["<s>", "</s>", "<unk>", *WORDS])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    special = {"bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(special))
    texts = [" ".join(WORDS[start:] + WORDS * 3) for start in range(len(WORDS))]
    (folder / "text").mkdir()
    lines = [json.dumps({"text": text}) + "\n" for text in texts]
    (folder / "text" / "train.jsonl").write_text("".join(lines))


def flags(folder: Path) -> list[str]:
    compiler = common.choice("compile", "none", "eager", "aot_eager", "inductor")
    settings = {
        "job.dump_folder": os.environ.get("BISECT_OUT", folder),
        "model.name": "llama3",
        "model.flavor": "debugmodel",
        "model.hf_assets_path": folder,
        "training.dataset": "c4_test",
        "training.dataset_path": folder / "text",
        "training.steps": STEPS,
        "training.seq_len": TOKENS,
        "training.local_batch_size": 4,
        "training.mixed_precision_param": "float32",
        "lr_scheduler.warmup_steps": 1,
        "metrics.log_freq": 1,
        "debug.seed": 0,
        "activation_checkpoint.mode": common.choice("ac", "none", "full", "selective"),
        "activation_checkpoint.selective_ac_option": "op",
    }
    for axis, flag in DEGREE_FLAGS.items():
        settings[f"parallelism.{flag}"] = common.choice(axis, "1", "2", "4", "8")
    words = [f"--{name}={value}" for name, value in settings.items()]
    if compiler != "none":
        words += ["--compile.enable", f"--compile.backend={compiler}"]
    return [*words, "--metrics.disable_color_printing"]


def make_trainer(words: list[str]) -> Any:
    try:
        from torchtitan.config import ConfigManager
        from torchtitan.models import llama3  # noqa: F401
        from torchtitan.tools.logging import init_logger
        from torchtitan.train import Trainer
    except ImportError as error:
        common.skip(f"torchtitan cannot be imported with this torch: {error}")
    init_logger()
    return Trainer(ConfigManager().parse_args(words))


def reduce_by_plain_sum(trainer: Any) -> None:
    """torchtitan's gradient divisor makes FSDP2 choose PREMUL_SUM, which gloo lacks."""
    for part in trainer.model_parts:
        for module in part.modules():
            if hasattr(module, "set_force_sum_reduction_for_comms"):
                module.set_force_sum_reduction_for_comms(True)


def train(trainer: Any) -> list[float]:
    """Train, and return each step's loss as torchtitan logged it on the last pipeline stage."""
    losses: list[float] = []
    log = trainer.metrics_processor.log

    def keep_loss(step: int, loss: float, *args: Any, **options: Any) -> None:
        losses.append(float(loss))
        log(step, loss, *args, **options)

    trainer.metrics_processor.log = keep_loss
    trainer.train()
    trainer.close()
    shared = torch.tensor(losses, dtype=torch.float64, device=common.DEVICE)
    dist.broadcast(shared, src=dist.get_world_size() - 1)
    return list(shared.tolist())


def main() -> None:
    on_cpu = common.DEVICE == "cpu"
    if on_cpu:
        present_cpu_as_accelerator()
        if os.environ.get("BISECT_CP", "1") != "1":
            common.serve_flash_attention_on_cpu()
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(HF_HOME=f"{folder}/cache", HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1")
        write_assets(Path(folder))
        trainer = make_trainer(flags(Path(folder)))
        if on_cpu:
            reduce_by_plain_sum(trainer)
        losses = train(trainer)
    common.leave_ranks()
    print(f"loss={losses[-1]:.6f}", flush=True)
    assert losses[-1] < losses[0], f"the loss went from {losses[0]:.6g} to {losses[-1]:.6g}"


if __name__ == "__main__":
    main()
