"""A run's present weights in the form that an export of the whole model has."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from meshwright.models import lora
from meshwright.models.family import structure
from meshwright.models.origin import persistent_buffers
from meshwright.models.recipes import undo_all
from meshwright.models.tying import first_names, stored_apart
from meshwright.trainer.checkpoints.exporting import usual_storage
from meshwright.trainer.job.job import Job


def stored_weights(job: Job, read: Callable[[str], Tensor]) -> Iterator[tuple[str, Tensor]]:
    """`read` gives a parameter from the ranks. Only those that make up one stored tensor are held at a time."""
    skeleton, config, on_ranks = structure(job.model), job.config.model, set(job.assignment().held_by_ranks)
    buffers, saved_as = persistent_buffers(skeleton), first_names(skeleton)
    shapes = {name: tuple(weight.shape) for name, weight in skeleton.named_parameters()}
    adapters = {name for name in shapes if config.lora.is_on and name.endswith(lora.PARTS)}

    def present(name: str) -> Tensor:
        if name in on_ranks:
            return read(name)
        return job.model.initial_weight(name, shapes[name]).to(torch.float32, copy=True)

    def merged(name: str) -> Tensor:
        if name in buffers:
            return read(name) if name in on_ranks else buffers[name].clone()
        weight, layer = present(saved_as[name]), name.removesuffix(".weight")
        parts = {part: present(layer + part) for part in lora.PARTS if layer + part in adapters}
        if not parts:
            return weight
        change = lora.change_of(parts, lora.is_transposed_at(skeleton, layer))
        return weight.add(change, alpha=config.lora.scale)

    own = {name: shape for name, shape in shapes.items() if name not in adapters}
    storage = stored_apart(job.origin.storage or usual_storage(config, own, buffers), skeleton)
    for key, tensor in undo_all(storage.recipes, merged):
        yield key, tensor.reshape(storage.entries[key].shape).contiguous()
