import json
import re
from collections import Counter
from dataclasses import dataclass

import torch

PAD, UNK = 0, 1


def words(text):
    return re.findall(r"[a-z]+|[^\sa-z]", text.lower())


class Vocabulary:
    def __init__(self, texts, min_count=1):
        counts = Counter(word for text in texts for word in words(text))
        self.items = ["<pad>", "<unk>", *sorted(w for w, c in counts.items() if c >= min_count)]
        self.index = {word: i for i, word in enumerate(self.items)}

    def __len__(self):
        return len(self.items)

    def encode(self, text, max_length):
        return [self.index.get(word, UNK) for word in words(text)][:max_length]

    def decode(self, ids):
        return " ".join(self.items[i] for i in ids if i != PAD)


class TicketDataset(torch.utils.data.Dataset):
    def __init__(self, records, vocabulary, queues, max_length):
        self.rows = [
            {
                "input_ids": vocabulary.encode(r["text"], max_length),
                "labels": queues.index(r["queue"]),
            }
            for r in records
        ]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, i):
        return self.rows[i]


@dataclass
class PadCollator:
    multiple: int = 4

    def __call__(self, rows):
        longest = max(len(row["input_ids"]) for row in rows)
        width = -(-longest // self.multiple) * self.multiple
        ids = torch.tensor([r["input_ids"] + [PAD] * (width - len(r["input_ids"])) for r in rows])
        labels = torch.tensor([row["labels"] for row in rows])
        return {"input_ids": ids, "attention_mask": (ids != PAD).long(), "labels": labels}


def load_splits(root, args):
    with open(root / args.train_file, encoding="utf-8") as lines:
        records = [json.loads(line) for line in lines][: args.max_samples]
    held = int(len(records) * args.eval_fraction)
    queues = sorted({record["queue"] for record in records})
    vocabulary = Vocabulary(record["text"] for record in records[held:])
    train = TicketDataset(records[held:], vocabulary, queues, args.max_length)
    evaluation = TicketDataset(records[:held], vocabulary, queues, args.max_length)
    return train, evaluation, vocabulary, queues
