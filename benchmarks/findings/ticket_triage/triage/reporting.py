import json
from pathlib import Path

import numpy as np


def confusion_matrix(guesses, labels, size):
    matrix = np.zeros((size, size), dtype=int)
    np.add.at(matrix, (labels, guesses), 1)
    return matrix


def format_confusion(matrix, queues):
    width = max(map(len, queues)) + 2
    lines = [" " * width + "".join(queue.rjust(width) for queue in queues)]
    for queue, row in zip(queues, matrix, strict=False):
        lines.append(queue.ljust(width) + "".join(str(count).rjust(width) for count in row))
    return "\n".join(lines)


def dump_mistakes(path, dataset, guesses, vocabulary, queues):
    with Path(path).open("w", encoding="utf-8") as out:
        for row, guess in zip(dataset, guesses, strict=False):
            if guess != row["labels"]:
                record = {
                    "text": vocabulary.decode(row["input_ids"]),
                    "expected": queues[row["labels"]],
                    "predicted": queues[guess],
                }
                out.write(json.dumps(record) + "\n")
