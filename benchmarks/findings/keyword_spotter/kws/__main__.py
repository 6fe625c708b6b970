import argparse
import logging

import torch

from . import settings
from .audio import make_loaders
from .engine import Engine
from .network import Spotter


def main():
    parser = argparse.ArgumentParser(prog="kws")
    parser.add_argument("--config")
    parser.add_argument("--init-from")
    parser.add_argument("overrides", nargs="*", metavar="section.key=value")
    args = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(levelname).1s %(name)s: %(message)s")

    cfg = settings.load(args.config, args.overrides)
    torch.manual_seed(cfg.seed)
    train, dev = make_loaders(cfg)
    model = Spotter(cfg.model, cfg.data.mel_bins, len(cfg.data.keywords))
    engine = Engine(model, cfg, len(train))
    if args.init_from:
        engine.restore(args.init_from)
    engine.fit(train, dev)
    print(f"best dev accuracy: {engine.best:.3f}")


if __name__ == "__main__":
    main()
