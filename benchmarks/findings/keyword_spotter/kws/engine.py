import logging
from pathlib import Path

import torch
import torch.nn.functional as F

log = logging.getLogger(__name__)


class Mean:
    def __init__(self):
        self.total, self.count = 0.0, 0

    def add(self, value, weight=1):
        self.total += float(value) * weight
        self.count += weight

    @property
    def value(self):
        return self.total / max(self.count, 1)


class Engine:
    def __init__(self, model, cfg, steps_per_epoch):
        self.model, self.cfg = model, cfg
        backend = cfg.train.compile_backend
        self.forward = torch.compile(model, backend=backend) if backend else model
        self.optimizer = torch.optim.AdamW(
            model.parameters(), lr=cfg.train.lr, weight_decay=cfg.train.weight_decay
        )
        self.schedule = torch.optim.lr_scheduler.OneCycleLR(
            self.optimizer, cfg.train.lr, total_steps=steps_per_epoch * cfg.train.epochs
        )
        self.best = -1.0

    def train_epoch(self, loader):
        self.model.train()
        running = Mean()
        for batch in loader:
            logits, commitment = self.forward(batch["mel"])
            loss = F.cross_entropy(logits, batch["label"]) + self.cfg.model.commitment * commitment
            self.optimizer.zero_grad(set_to_none=True)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.cfg.train.clip)
            self.optimizer.step()
            self.schedule.step()
            running.add(loss.detach())
        return running.value

    @torch.no_grad()
    def accuracy(self, loader):
        self.model.eval()
        hits = Mean()
        for batch in loader:
            logits, _ = self.model(batch["mel"])
            hits.add((logits.argmax(-1) == batch["label"]).float().mean(), len(logits))
        return hits.value

    def fit(self, train, dev):
        for epoch in range(self.cfg.train.epochs):
            self.model.codebook.adapting = epoch >= self.cfg.train.codebook_warmup_epochs
            loss, accuracy = self.train_epoch(train), self.accuracy(dev)
            log.info(
                "epoch %d loss %.4f dev_acc %.3f perplexity %.2f",
                epoch,
                loss,
                accuracy,
                self.model.codebook.perplexity(),
            )
            if accuracy > self.best:
                self.best = accuracy
                self.save(epoch)

    def save(self, epoch):
        if not self.cfg.train.out_dir:
            return
        folder = Path(self.cfg.train.out_dir)
        folder.mkdir(parents=True, exist_ok=True)
        torch.save({"epoch": epoch, "model": self.model.state_dict()}, folder / "best.pt")

    def restore(self, path):
        self.model.load_state_dict(torch.load(path, map_location="cpu")["model"])
