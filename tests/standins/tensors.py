"""Writes recordings as the recorder beside torch does, from the fingerprint's definition."""

import base64
import gzip
import json
import random
import struct
import zlib

from torchbisect.tensors.probing import Log
from torchbisect_workers.inside.tensors.protocol import WIDTH, turns

FLOAT32 = 2.0**-23


def matrix(seed, rows=8, columns=8):
    dice = random.Random(seed)
    return [[dice.gauss(0, 1) for _ in range(columns)] for _ in range(rows)]


def times(values, factor):
    return [[value * factor for value in row] for row in values]


def plus(one, other, share=1.0):
    pairs = (zip(a, b, strict=True) for a, b in zip(one, other, strict=True))
    return [[a + share * b for a, b in row] for row in pairs]


def columns(values, start, stop):
    return [row[start:stop] for row in values]


def fingerprint(values):
    ordered, summed = [0j] * WIDTH, [0j] * WIDTH
    for r, row in enumerate(values):
        for c, value in enumerate(row):
            ordered = [a + value * turn for a, turn in zip(ordered, turns(r, c), strict=True)]
            summed = [a + value * turn for a, turn in zip(summed, turns(0, c), strict=True)]
    doubles = [part for each in (*ordered, *summed) for part in (each.real, each.imag)]
    return {
        "shape": [len(values), len(values[0])],
        "epsilon": FLOAT32,
        "values": base64.b64encode(struct.pack(f"<{4 * WIDTH}d", *doubles)).decode(),
        "squares": sum(value * value for row in values for value in row),
        "bits": zlib.crc32(repr(values).encode()),
        "nonfinite": 0,
        "whole": "",
        "shards": 1,
    }


class Rank:
    """One process's records. With `noise`, each computed tensor is that far off, at random."""

    def __init__(self, number=0, noise=0.0):
        self.number, self.noise, self.step, self.records = number, noise, 1, []

    def note(self, kind, name, values=None, **more):
        record = {"step": self.step, "rank": self.number, "time": len(self.records), **more}
        if values and self.noise and kind != "start":
            error = matrix(f"{self.noise} {len(self.records)}", len(values), len(values[0]))
            values = plus(values, error, self.noise)
        if values:
            record["fingerprint"] = fingerprint(values)
        self.records.append({**record, "kind": kind, "name": name})

    def edge(self, kind, name, values, caller="", **more):
        usual = {"during": "forward", "slot": "0", "turn": 0, "computed": True, "training": True}
        self.note(kind, name, values, **usual | {"caller": caller} | more)

    def end_step(self):
        self.note("fact", "stepped")
        self.step += 1


def written(folder, *ranks, has_failed=False):
    folder.mkdir()
    for rank in ranks:
        lines = "".join(json.dumps(record) + "\n" for record in rank.records)
        (folder / f"tensors-0-{rank.number}.gz").write_bytes(gzip.compress(lines.encode()))
    return Log(str(folder), has_failed)
