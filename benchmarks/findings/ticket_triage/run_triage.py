"""Fine-tune a small decoder to route support tickets."""

import json
import logging
import sys
import tempfile
from pathlib import Path

import numpy as np
from transformers import HfArgumentParser, Trainer, TrainingArguments, set_seed
from triage.arguments import DataArguments, ModelArguments
from triage.callbacks import FootprintCallback, TargetAccuracyCallback
from triage.modeling import build_model, merge_adapters
from triage.reporting import confusion_matrix, format_confusion
from triage.tickets import PadCollator, load_splits

ROOT = Path(__file__).resolve().parent
DEFAULTS = {
    "use_cpu": True,
    "report_to": "none",
    "disable_tqdm": True,
    "eval_strategy": "epoch",
    "save_strategy": "epoch",
    "save_total_limit": 1,
}
logger = logging.getLogger("run_triage")


def compute_metrics(prediction):
    guesses, labels = prediction.predictions.argmax(-1), prediction.label_ids
    recalls = [np.mean(guesses[labels == queue] == queue) for queue in np.unique(labels)]
    return {"accuracy": float(np.mean(guesses == labels)), "macro_recall": float(np.mean(recalls))}


def main(recipe, scratch):
    parser = HfArgumentParser((ModelArguments, DataArguments, TrainingArguments))
    model_args, data_args, training_args = parser.parse_dict(
        {**DEFAULTS, "output_dir": scratch, **recipe}
    )
    set_seed(training_args.seed)

    train_dataset, eval_dataset, vocabulary, queues = load_splits(ROOT, data_args)
    logger.info(f"{len(train_dataset)} tickets, {len(vocabulary)} words, queues: {queues}")
    model = build_model(model_args, len(vocabulary), queues)
    trainer = Trainer(
        model=model,
        args=training_args,
        train_dataset=train_dataset,
        eval_dataset=eval_dataset,
        data_collator=PadCollator(),
        compute_metrics=compute_metrics,
        callbacks=[FootprintCallback(), TargetAccuracyCallback(0.99)],
    )
    result = trainer.train(resume_from_checkpoint=training_args.resume_from_checkpoint)
    logger.info(f"Finished after {result.global_step} steps with loss {result.training_loss:.4f}")
    output = trainer.predict(eval_dataset)
    matrix = confusion_matrix(output.predictions.argmax(-1), output.label_ids, len(queues))
    print(format_confusion(matrix, queues))
    if model_args.merge_adapters:
        merge_adapters(model)
        trainer.save_model()


if __name__ == "__main__":
    logging.basicConfig(format="%(levelname)s - %(name)s - %(message)s", level=logging.INFO)
    recipe_path = Path(sys.argv[1]) if len(sys.argv) > 1 else ROOT / "recipe.json"
    with tempfile.TemporaryDirectory() as scratch:
        main(json.loads(recipe_path.read_text()), scratch)
