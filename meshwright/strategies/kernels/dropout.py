"""Dropout masks as a stateless function of seed, step, site and global element index."""

import hashlib
from collections.abc import Sequence

import torch
from torch import Tensor

_INT32_MIN = -(2**31)
_ODD_64 = (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D)
_ODD_32 = (0x7FEB352D, 0x2C1B3C6D)


def step_key(seed: int, step: int) -> int:
    return int.from_bytes(hashlib.sha256(f"dropout/{seed}/{step}".encode()).digest()[:7])


def keep_mask(
    key: Tensor,
    training: Tensor,
    micro_batch: Tensor | int,
    starts: Sequence[Tensor | int],
    site: Tensor | int,
    shape: Sequence[int],
    global_shape: Sequence[int],
    rate: float,
    samples: Sequence[int] | None = None,
) -> Tensor:
    """Which elements survive, in the block of `shape` at `starts` of a micro-batch's tensor of `global_shape`.

    `training` is 1, or 0 to keep everything. `samples` says how micro-batches make up the whole batch's tensor: along
    which dim, in turns of how many entries, and how many there are. By default they follow each other along dim 0.
    """
    along, turn, count = samples or (0, global_shape[0], 1)
    indices = [torch.arange(length, device=key.device) + start for start, length in zip(starts, shape, strict=True)]
    is_one_turn = turn == global_shape[along]
    indices[along] = (
        indices[along] + (micro_batch + (0 if is_one_turn else indices[along] // turn * (count - 1))) * turn
    )
    *leading, columns = indices
    rows = torch.zeros((), dtype=torch.int64, device=key.device)
    for dim, index in enumerate(leading):
        rows = rows.unsqueeze(-1) * (global_shape[dim] * (count if dim == along else 1)) + index
    # The costly 64-bit hash runs once a row and once a column, and only a 32-bit one on every element.
    salt = mix_bits(key + site)
    bits = mix_bits(salt + rows).to(torch.int32).unsqueeze(-1) + mix_bits(~salt - columns).to(torch.int32)
    bits = bits * _ODD_32[0]
    bits = (bits ^ ((bits >> 15) & 0x1FFFF)) * _ODD_32[1]
    return bits >= (training * int(rate * 2**32) + _INT32_MIN).to(torch.int32)


def keep_scale(training: Tensor, rate: float) -> Tensor:
    return 1 / (1 - rate * training.to(torch.float64))


def apply_mask(x: Tensor, keep: Tensor, scale: Tensor) -> Tensor:
    return x * keep * scale


def mix_bits(x: Tensor) -> Tensor:
    for multiplier in _ODD_64:
        x = (x ^ ((x >> 32) & 0xFFFFFFFF)) * multiplier
    return x ^ ((x >> 32) & 0xFFFFFFFF)
