"""Brings the pieces of each matrix that the optimizer maps whole to one rank of the stage, and the results back."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from meshwright.strategies.differentiate.matrices import matrix_owners
from meshwright.strategies.ir.graph import META
from meshwright.strategies.plan import Plan
from meshwright.trainer.checkpoints.boxes import Box, slot_boxes
from meshwright.trainer.optim.protocol import Optimizer, Step


class Piece(NamedTuple):
    """A box of a matrix. Its meta `values` say where it lies in the updated part of a rank's bucket."""

    box: Box
    bucket: int
    owner: int

    def of(self, flats: Sequence[Tensor]) -> Tensor:
        flat, view = flats[self.bucket], self.box.values
        return flat.as_strided(view.shape, view.stride(), flat.storage_offset() + view.storage_offset())


class MatrixExchange:
    """Ranks are counted within the stage. Each element is sent by one of its holders, and returned to all of them."""

    def __init__(self, plan: Plan, optimizer: Optimizer, rank: int) -> None:
        self._plan, self._optimizer = plan, optimizer
        self._ranks = plan.mesh.members(plan.mesh.within_stage, rank)
        owners = matrix_owners(plan.variant(rank).buckets, optimizer, len(self._ranks))
        self._owners, index = {matrix.name: owner for matrix, owner in owners.items()}, self._ranks.index(rank)
        count = len(self._ranks) if owners else 0
        self.traffic = torch.zeros(2, count, count, dtype=torch.int64)
        buckets = enumerate(plan.variant(rank).buckets)
        self._first_bucket = next((at for at, each in buckets if owners.keys() & each.parameters), 0)
        self._sent: list[Piece] = []
        self._held: list[Piece] = []
        self._arriving: list[Piece] = []
        self._returned: list[Piece] = []
        for holder in range(count):
            sent, held = (sorted(self._pieces(holder, once), key=lambda piece: piece.owner) for once in (True, False))
            self.traffic[0, holder], self.traffic[1, :, holder] = self._sizes(sent), self._sizes(held)
            self._arriving += (piece for piece in sent if piece.owner == index)
            self._returned += (piece for piece in held if piece.owner == index)
            if holder == index:
                self._sent, self._held = sent, held

    def _pieces(self, holder: int, once: bool) -> Iterator[Piece]:
        mesh, rank = self._plan.mesh, self._ranks[holder]
        at = mesh.coordinate(rank)
        for number, bucket in enumerate(self._plan.variant(rank).buckets):
            index = mesh.index_in(bucket.group, rank)
            is_copy = any(at[axis] for axis in bucket.parameters[0].copy_axes())
            if once and (is_copy or (bucket.replicas and mesh.index_in(bucket.replicas, rank))):
                continue
            held = bucket.held(1, index)
            flat, wanted = torch.empty(len(held), device=META), bucket.shard(index) if once else held
            for slot in (slot for slot in bucket.slots if slot.parameter.name in self._owners):
                for box in slot_boxes("", slot, at, flat, held, wanted):
                    yield Piece(box, number, self._owners[box.name])

    def _sizes(self, pieces: Sequence[Piece]) -> Tensor:
        sizes = [0] * len(self._ranks)
        for piece in pieces:
            sizes[piece.owner] += piece.box.values.numel()
        return torch.tensor(sizes)

    def directions(self, gradients: Sequence[Tensor], state: dict[str, list[Tensor]], step: Step) -> Tensor:
        """The gradients' buffers hold them, until they get the results."""
        for piece in self._held:
            own = {name: piece.of(flats) for name, flats in state.items()}
            piece.of(gradients).copy_(self._optimizer.direction(piece.of(gradients), own, step))
        return _end_to_end([piece.of(gradients) for piece in self._sent], gradients[self._first_bucket])

    def map_matrices(self, pieces: Tensor) -> Tensor:
        shapes = {piece.box.name: piece.box.shape for piece in self._arriving}
        matrices = {name: pieces.new_empty(shape) for name, shape in shapes.items()}
        _fill([matrices[piece.box.name][piece.box.region] for piece in self._arriving], pieces)
        for matrix in matrices.values():
            matrix.copy_(self._optimizer.map_matrix(matrix))
        return _end_to_end([matrices[piece.box.name][piece.box.region] for piece in self._returned], pieces)

    def put_results(self, results: Tensor, gradients: Sequence[Tensor]) -> None:
        _fill([piece.of(gradients) for piece in self._held], results)


def _end_to_end(views: Sequence[Tensor], like: Tensor) -> Tensor:
    return torch.cat([like.new_empty(0), *(view.flatten() for view in views)]).unsqueeze(1)


def _fill(views: Sequence[Tensor], flat: Tensor) -> None:
    for view, part in zip(views, flat.flatten().split([view.numel() for view in views]), strict=False):
        view.copy_(part.view(view.shape))
