import logging

from transformers import TrainerCallback

logger = logging.getLogger(__name__)


class FootprintCallback(TrainerCallback):
    """Reports what is trained, and keeps the optimizer's checkpoints down to that."""

    def on_train_begin(self, args, state, control, model=None, optimizer=None, **kwargs):
        optimizer.param_groups = [
            group
            for group in optimizer.param_groups
            if any(p.requires_grad for p in group["params"])
        ]
        trained = sum(p.numel() for group in optimizer.param_groups for p in group["params"])
        total = sum(p.numel() for p in model.parameters())
        logger.info(f"Training {trained:,} of {total:,} parameters ({trained / total:.1%})")


class TargetAccuracyCallback(TrainerCallback):
    def __init__(self, target):
        self.target = target

    def on_evaluate(self, args, state, control, metrics=None, **kwargs):
        if metrics.get("eval_accuracy", 0.0) >= self.target:
            logger.info(f"Reached the target accuracy at step {state.global_step}")
            control.should_training_stop = True
