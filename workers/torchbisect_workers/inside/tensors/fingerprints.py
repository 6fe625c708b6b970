"""Computes a shard's fingerprint on its device, a tile at a time, so that memory stays flat."""

from __future__ import annotations

import base64
import functools
import math
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from .protocol import COLUMN_FREQUENCIES, ROW_FREQUENCIES, WIDTH, Fingerprint, turns
from .shards import Block, Shard

MOST_ROWS, MOST_COLUMNS = 1 << 14, 1 << 10
# Elements in a tile: enough that Python's share is small, and that an accelerator is kept busy
ON_CPU, ON_DEVICE = 1 << 21, 1 << 24
# What stands for NaN, +inf and -inf. Small values keep a mask from drowning the other elements.
STAND_INS = (13.0, 11.0, -7.0)
HUGE = 1e15  # beyond which an element counts as infinite, since its square could overflow


class Sums(NamedTuple):
    """A fingerprint that is still on the device."""

    shard: Shard  # without its blocks
    values: Any
    squares: Any
    bits: Any
    nonfinite: Any

    @property
    def is_ready(self) -> bool:
        """Whether reading it waits for no device."""
        return bool(self.values.device.type == "cpu")

    def read(self) -> Fingerprint:
        shard = self.shard
        doubles = torch.view_as_real(self.values * shard.scale).flatten().tolist()
        return {
            "shape": list(shard.shape),
            "epsilon": torch.finfo(shard.dtype).eps if shard.dtype.is_floating_point else 0.0,
            "values": base64.b64encode(struct.pack(f"<{4 * WIDTH}d", *doubles)).decode(),
            "squares": None if shard.is_term else self.squares.item(),
            "bits": self.bits.item(),
            "nonfinite": self.nonfinite.item(),
            "whole": shard.whole,
            "shards": shard.shards,
        }


def sums_of(shard: Shard) -> Sums:
    device = shard.blocks[0].tensor.device if shard.blocks else torch.device("cpu")
    values = torch.zeros(2, WIDTH, dtype=torch.complex128, device=device)
    squares = torch.zeros((), dtype=torch.float64, device=device)
    bits, nonfinite = torch.zeros(2, dtype=torch.int64, device=device).unbind()
    is_wide = shard.dtype in (torch.float64, torch.int64, torch.int32) or has_coarse_matmul()
    dtype, word = (torch.float64, torch.int64) if is_wide else (torch.float32, torch.int32)
    by_row, by_column, odd = _tables(device, dtype)
    most = _tile_size(device)
    for tile, row, column in (tile for block in shard.blocks for tile in _tiles(block, most)):
        tile, (height, width) = tile.to(dtype), tile.shape
        bits = 31 * bits + _checksum(tile.view(word), odd)
        # On a processor, looking first costs no wait.
        if device.type != "cpu" or not (norm := _norm(tile)) < HUGE:
            nonfinite = nonfinite + (~tile.isfinite()).sum()
            tile = torch.where(tile.abs() > HUGE, tile * math.inf, tile).nan_to_num(*STAND_INS)
            norm = _norm(tile)
        squares += norm * norm
        mixed = (by_row[:, :height] @ tile).double()
        down = torch.complex(mixed[:WIDTH], mixed[WIDTH:-1])
        waves = by_column[:, :width]
        found = torch.stack([(down * waves).sum(dim=1), (mixed[-1] * waves).sum(dim=1)])
        if row or column:
            found *= found.new_tensor([turns(row, column), turns(0, column)])
        values += found
    return Sums(shard._replace(blocks=[]), values, squares, bits, nonfinite)


def _checksum(words: Any, odd: Any) -> Any:
    """It depends on every bit, and on where that lies."""
    mixed = _scratch(words.device, words.dtype)[: words.numel()].view(words.shape)
    torch.bitwise_right_shift(words, 15, out=mixed)  # or any two changes of sign would cancel
    mixed ^= words
    mixed *= odd[: words.shape[1]]
    return (mixed.sum(dim=1, dtype=words.dtype).long() * odd[: len(words)]).sum()


@functools.cache
def _scratch(device: Any, dtype: Any) -> Any:
    """Room for one tile. Fresh memory for each would cost more than the sums do."""
    with torch.inference_mode(False):
        return torch.empty(_tile_size(device), dtype=dtype, device=device)


def _tile_size(device: Any) -> int:
    return ON_CPU if device.type == "cpu" else ON_DEVICE


def has_coarse_matmul() -> bool:
    """Whether float32 products may be rounded to fewer bits, as with TF32."""
    try:
        return bool(torch.get_float32_matmul_precision() != "highest")
    except RuntimeError:  # the job has set it for one back end
        return True


def _norm(tile: Any) -> Any:
    return torch.linalg.vector_norm(torch.linalg.vector_norm(tile, dim=1).double())


@functools.cache
def _tables(device: Any, dtype: Any) -> tuple[Any, Any, Any]:
    """The cosines, sines and ones by row; the waves by column; and the checksum's factors."""

    def waves(frequencies: tuple[float, ...], size: int) -> Any:
        indices = torch.arange(size, dtype=torch.float64, device=device)
        angles = torch.outer(indices.new_tensor(frequencies), indices)
        return torch.polar(torch.ones_like(angles), angles)

    down = waves(ROW_FREQUENCIES, MOST_ROWS)
    by_row = torch.cat([down.real, down.imag, torch.ones_like(down.real[:1])]).to(dtype)
    odd = torch.arange(1, 2 * MOST_ROWS, 2, dtype=torch.int32, device=device)
    return by_row, waves(COLUMN_FREQUENCIES, MOST_COLUMNS), odd


def _tiles(block: Block, most: int) -> Iterator[Block]:
    """Matrices of at most so many elements. No more than that is ever copied."""
    tensor, row, column = block
    if not tensor.numel():
        return
    columns = tensor.shape[-1] if tensor.ndim else 1
    if tensor.ndim > 2 and tensor.numel() > most and not tensor.is_contiguous():
        each = tensor[0].numel() // columns
        for index, part in enumerate(tensor):
            yield from _tiles(Block(part, row + index * each, column), most)
        return
    matrix, width = tensor.reshape(-1, columns), min(columns, MOST_COLUMNS)
    height = min(MOST_ROWS, most // width)
    for top in range(0, len(matrix), height):
        for left in range(0, columns, width):
            yield Block(matrix[top : top + height, left : left + width], row + top, column + left)
