"""Finds the plain tensor that a rank holds of a tensor, and its place in the whole."""

from __future__ import annotations

import functools
import importlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist


class OpaqueError(Exception):
    """The tensor cannot be read. The message says what it is."""


class Block(NamedTuple):
    """Consecutive rows of the whole tensor's matrix."""

    tensor: Any
    row: int = 0
    column: int = 0


class Shard(NamedTuple):
    shape: tuple[int, ...]  # of the whole
    dtype: Any
    blocks: list[Block]
    whole: str = ""  # as in a `Fingerprint`
    shards: int = 1
    is_term: bool = False  # the ranks' tensors are added up, and not laid side by side
    scale: float = 1.0


def local_of(tensor: Any) -> Any:
    """The tensor that has the data, without waiting for the collective that may be filling it."""
    tensor = getattr(tensor, "_local_tensor", tensor)
    return tensor.elem if _is_async(tensor) else tensor


def _is_async(tensor: Any) -> bool:
    return type(tensor).__name__ == "AsyncCollectiveTensor"


def is_in_flight(tensor: Any) -> bool:
    """Whether it is a collective's result that the job has not waited for yet."""
    local = getattr(tensor, "_local_tensor", tensor)
    if not _is_async(local) or local.completed:
        return False
    # The job may have waited through a view, which leaves this one's flag as it was.
    unfinished = getattr(torch._C._distributed_c10d, "_get_work_registry_size", None)
    return unfinished is None or unfinished() > 0


def shard_of(tensor: Any) -> Shard:
    """Raises OpaqueError."""
    local = _readable(local_of(tensor))
    if hasattr(tensor, "_local_tensor"):
        return _of_dtensor(tensor, local)
    return Shard(tuple(local.shape), local.dtype, [Block(local)])


def _readable(tensor: Any) -> Any:
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise OpaqueError(f"a {type(tensor).__name__}")
    if isinstance(tensor, torch.nn.UninitializedParameter):
        raise OpaqueError("a lazy parameter")
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise OpaqueError("a sparse, nested or quantized tensor")
    if tensor.is_meta or torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        raise OpaqueError("a tensor with no data of its own")
    if tensor.numel() and not tensor.untyped_storage().nbytes():
        raise OpaqueError("a tensor whose memory was freed")
    tensor = tensor.detach()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


# DTensor: FSDP2, tensor parallel and others


def _of_dtensor(tensor: Any, local: Any) -> Shard:
    mesh, shape = tensor.device_mesh, tuple(tensor.shape)
    if (coordinates := mesh.get_coordinate()) is None or tensor.is_complex():
        raise OpaqueError("a DTensor that is complex, or on other ranks")
    copy, shards, is_term, scale = [], 1, False, 1.0
    for axis, placement in enumerate(tensor.placements):
        if placement.is_replicate():
            copy.append(coordinates[axis])
            continue
        shards *= mesh.size(axis)
        if placement.is_partial():
            operation = placement.reduce_op
            if type(placement).__name__ != "Partial" or operation not in ("sum", "avg"):
                raise OpaqueError(f"a DTensor that is {type(placement).__name__}({operation})")
            is_term = True
            scale /= mesh.size(axis) if operation == "avg" else 1
    first_rank, offsets = _place(shape, mesh, tuple(tensor.placements))
    blocks = list(_blocks(local, shape, offsets)) if local.numel() else []
    return Shard(shape, local.dtype, blocks, f"{first_rank} {copy}", shards, is_term, scale)


@functools.lru_cache(maxsize=4096)
def _place(shape: tuple[int, ...], mesh: Any, placements: Any) -> tuple[int, tuple[int, ...]]:
    """The mesh's lowest rank, and where this rank's shard begins."""
    package = type(placements[0]).__module__.rpartition(".")[0]
    if not package.startswith("torch.distributed."):  # the placements are native
        package = "torch.distributed.tensor"
    locate = importlib.import_module(f"{package}._utils").compute_local_shape_and_global_offset
    return int(mesh.mesh.min()), tuple(locate(torch.Size(shape), mesh, placements)[1])


def _blocks(
    local: Any, shape: tuple[int, ...], offsets: tuple[int, ...], row: int = 0
) -> Iterator[Block]:
    if local.ndim < 2:
        yield Block(local, row, offsets[0] if offsets else 0)
        return
    each = math.prod(shape[1:-1])  # rows, for one index of the first dimension
    if tuple(local.shape[1:-1]) == shape[1:-1]:
        yield Block(local, row + offsets[0] * each, offsets[-1])
        return
    for index, part in enumerate(local, offsets[0]):
        yield from _blocks(part, shape[1:], offsets[1:], row + index * each)


# Parameters. DeepSpeed's ZeRO keeps them and their gradients as slices of flat buffers.


def data_of(parameter: Any) -> Any:
    """The tensor in which this rank keeps the parameter between its uses."""
    return local_of(getattr(parameter, "ds_tensor", parameter))


def weight_of(parameter: Any) -> Shard:
    if hasattr(parameter, "ds_tensor"):
        return _of_partition(parameter, parameter.ds_tensor)
    return shard_of(parameter)


def zero_gradient_of(parameter: Any) -> Shard | None:
    """This rank's part of the reduced gradient, if ZeRO keeps it. Valid only at the step."""
    if hasattr(parameter, "_z3_optimizer"):
        flat = parameter._z3_optimizer.get_local_fp32_grad_for_param(parameter)
        return _of_partition(parameter, flat)
    if not hasattr(parameter, "_hp_mapping"):
        return None
    flat, start = parameter.new_empty(0), 0
    if (mapping := parameter._hp_mapping) is not None:
        flat = mapping.get_lp_grad_fragment(parameter._index_in_param_group)
        start = mapping.lp_fragment_address.start
    return _of_flat(flat, start, tuple(parameter.shape), parameter._dp_group)


def _of_partition(parameter: Any, flat: Any) -> Shard:
    group = parameter.ds_process_group
    start = _position(group)[0] * parameter.ds_tensor.numel()
    return _of_flat(flat, start, tuple(parameter.ds_shape), group)


def _of_flat(flat: Any, start: int, shape: tuple[int, ...], group: Any) -> Shard:
    flat = _readable(flat).reshape(-1)[: max(0, math.prod(shape) - start)]  # without padding
    dtype, columns, blocks = flat.dtype, shape[-1] if shape else 1, []
    while flat.numel():  # the end of a row, whole rows, and the beginning of one
        row, column = divmod(start, columns)
        width = min(columns - column, flat.numel())
        height = flat.numel() // columns if width == columns else 1
        blocks.append(Block(flat[: height * width].view(height, width), row, column))
        flat, start = flat[height * width :], start + height * width
    ranks = _position(group)[1]
    return Shard(shape, dtype, blocks, str(min(ranks)), len(ranks))


@functools.cache  # the last weights are read when the job has already left its groups
def _position(group: Any) -> tuple[int, list[int]]:
    """This rank's index in the group, and all of its ranks."""
    return dist.get_rank(group), dist.get_process_group_ranks(group or dist.group.WORLD)
