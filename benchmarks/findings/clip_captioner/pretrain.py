"""Train a tiny video captioner: python pretrain.py [run.toml] [--eager]"""

import argparse
import logging
from itertools import islice
from pathlib import Path

import torch
import torch.nn.functional as F
from captioner.config import Config
from captioner.corpus import batches
from captioner.layers import Captioner
from captioner.support import Ema, warmup_cosine, write_checkpoint

logger = logging.getLogger("pretrain")


def train(cfg: Config, eager: bool) -> None:
    torch.manual_seed(cfg.run.seed)
    model = Captioner(cfg.model, cfg.corpus)
    logger.info("%d parameters", sum(p.numel() for p in model.parameters()))
    optimizer = torch.optim.AdamW(model.parameters(), cfg.optim.lr, tuple(cfg.optim.betas))
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, warmup_cosine(cfg.optim.warmup, cfg.optim.steps)
    )
    ema = Ema(model, cfg.optim.ema)
    if cfg.run.compile and not eager:
        model.compile()

    stream = batches(cfg.corpus, cfg.run.batch, cfg.run.seed)
    for step, batch in enumerate(islice(stream, cfg.optim.steps), start=1):
        logits = model(batch.patches, batch.tokens[:, :-1], batch.positions)
        loss = F.cross_entropy(logits.flatten(0, 1), batch.tokens[:, 1:].flatten())
        if not loss.isfinite():
            raise FloatingPointError(f"loss is {loss.item()} at step {step}")
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        ema.update(model)
        if step % cfg.run.log_every == 0:
            logger.info(
                "step %3d | loss %.4f | lr %.2e", step, loss.item(), schedule.get_last_lr()[0]
            )
        if cfg.run.checkpoint_every and step % cfg.run.checkpoint_every == 0:
            write_checkpoint(
                Path(cfg.run.checkpoint_dir), step, model=model.state_dict(), ema=ema.shadow
            )


if __name__ == "__main__":
    cli = argparse.ArgumentParser(description=__doc__)
    cli.add_argument("config", nargs="?", type=Path, default=Path(__file__).with_name("run.toml"))
    cli.add_argument("--eager", action="store_true")
    options = cli.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    train(Config.read(options.config), options.eager)
