"""The fields of a batch."""

from collections.abc import Sequence

from meshwright.strategies.ir.mesh import AXES, Mesh, Placements, Shard

FIELDS = {"tokens": ("samples", "sequence"), "targets": ("samples", "sequence")}  # with the names of their dims


def field_placements(name: str, shape: Sequence[int], mesh: Mesh) -> Placements:
    """Each axis splits the dim that it is for."""
    dims = {axis: FIELDS[name].index(AXES[axis]) for axis in mesh.split_axes if AXES[axis] in FIELDS[name]}
    return Placements(**{axis: Shard.balanced(dim, shape[dim], mesh[axis]) for axis, dim in dims.items()})
