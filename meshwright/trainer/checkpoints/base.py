"""The pretrained model that holds a checkpoint's frozen weights."""

from collections.abc import Collection

from torch import nn

from meshwright.conf.errors import ConfigError
from meshwright.models.origin import Storage
from meshwright.models.stored import StoredTensors
from meshwright.trainer.checkpoints.manifest import Base, Checkpoint


def base_of(source: str | None, model: nn.Module, storage: Storage | None) -> Base | None:
    """Without its checksum, which only a run that saves needs."""
    stored = {name for name, recipe in storage.recipes if recipe.kind != "grown"} if storage else set()
    frozen = frozenset(name for name, weight in model.named_parameters() if not weight.requires_grad and name in stored)
    if source is None or not frozen:
        return None
    return Base(source=Base.absolute(source), parameters=frozen)


def with_checksum(base: Base, storage: Storage) -> Base:
    if base.crc32 is not None:
        return base
    return base.model_copy(update={"crc32": StoredTensors.open(base.source).checksum(_keys(base, storage))})


def open_base(checkpoint: Checkpoint, storage: Storage, source: str, advice: str) -> StoredTensors:
    base = checkpoint.manifest.base
    assert base is not None
    needs = f"The checkpoint {checkpoint.path} takes its frozen weights from {base.source}"
    try:
        stored, keys = StoredTensors.open(source), _keys(base, storage)
    except ConfigError as error:
        raise ConfigError(f"{needs}, and {source} cannot be read. {advice} {error}") from error
    if not stored.entries.keys() >= {*keys} or (checkpoint.verified and stored.checksum(keys) != base.crc32):
        raise ConfigError(f"{needs}, but {source} now holds other weights than the run had. {advice}")
    return stored


def _keys(base: Base, storage: Storage) -> Collection[str]:
    trained = {key for name, recipe in storage.recipes if name not in base.parameters for key in recipe.sources()}
    frozen = {key for name, recipe in storage.recipes if name in base.parameters for key in recipe.sources()}
    return frozen | (storage.entries.keys() - trained)
