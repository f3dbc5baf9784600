"""What a checkpoint says of itself, in checkpoint.json."""

import json
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, Field, PositiveInt

from meshwright.conf.errors import ConfigError
from meshwright.conf.layout import ModelConfig
from meshwright.conf.schema import listed
from meshwright.trainer.data.reading import Reading

FORMAT = 1
MANIFEST = "checkpoint.json"
# Tensors are named by one of these prefixes and the model's own name for the parameter.
WEIGHTS, OPTIMIZER_STATE = "model.", "optimizer.{}."
UPDATES, LOSS_SCALE = "optimizer.updates", "optimizer.loss_scale_history"
NORM_HISTORY = "optimizer.norm_history"
Health = Literal["sound", "doubtful", "ruined"]


class DamagedError(ConfigError):
    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(f"The checkpoint {path} is damaged: {cause}.")


class Checksum(NamedTuple):
    size: int
    crc32: int

    @classmethod
    def of(cls, path: Path) -> "Checksum":
        size = crc = 0
        with path.open("rb") as file:
            while block := file.read(1 << 22):
                size, crc = size + len(block), zlib.crc32(block, crc)
        return cls(size, crc)


def health_of(loss: float | None, sound_loss: float) -> Health:
    """By a checkpoint's loss, against that of the last sound weights."""
    if loss is None or loss <= 2 * sound_loss + 1:
        return "sound"
    return "doubtful" if loss <= 10 * (sound_loss + 1) else "ruined"


class DataIdentity(BaseModel):
    """With the config and the step, this decides every later batch."""

    digest: str
    tokens: int
    samples: int  # in an epoch
    reading: Reading = Reading()
    place: tuple[int, int] = (0, 0)  # a step, and the samples of this data that had been taken by then


class Base(BaseModel):
    """The pretrained model whose files hold these frozen parameters, in the checkpoint's place."""

    source: str
    parameters: frozenset[str]
    crc32: int | None = None  # of the stored tensors that they and the unused ones come from

    @staticmethod
    def absolute(source: str) -> str:
        return str(folder.resolve()) if (folder := Path(source).expanduser()).is_dir() else source


class Manifest(BaseModel):
    format: int = FORMAT
    step: PositiveInt
    model: ModelConfig
    settings: dict[str, Any]  # the data, train and optim keys, as in "optim.lr"
    data: DataIdentity
    end_of_text: str | None
    base: Base | None = None
    val_loss: float | None = None
    loss: float | None = None  # on its step's batch
    health: Health = "sound"
    files: dict[Annotated[str, Field(pattern=r"^\.?\w[\w.]*$")], Checksum]


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    manifest: Manifest
    verified: bool = True

    @classmethod
    def open(cls, path: Path, verify: bool = True) -> "Checkpoint":
        """`verify` reads every file, to hold it against its checksum."""
        try:
            content = json.loads((path / MANIFEST).read_bytes())
            if content["format"] > FORMAT:
                raise ConfigError(
                    f"The checkpoint {path} has format {content['format']}, and this release reads up to {FORMAT}. "
                    "Upgrade Meshwright."
                )
            manifest = Manifest.model_validate(content)
            for name, expected in manifest.files.items() if verify else ():
                if (size := (path / name).stat().st_size) != expected.size:
                    raise DamagedError(path, f"{name} has {size:,} of its {expected.size:,} bytes")
                if Checksum.of(path / name) != expected:
                    raise DamagedError(path, f"{name} does not match its checksum")
        except FileNotFoundError as error:
            raise DamagedError(path, f"{Path(error.filename).name} is missing") from error
        except (ValueError, KeyError, TypeError) as error:
            raise DamagedError(path, f"{MANIFEST} is not valid") from error
        except OSError as error:  # which may pass, so an older checkpoint must not take this one's place
            raise ConfigError(f"The checkpoint {path} cannot be read: {error}.") from error
        if "reading" not in content["data"]:
            manifest.data.reading = Reading(held_out=listed(manifest.settings.get("data.val_path")))
        return cls(path, manifest, verify)

    @property
    def step(self) -> int:
        return self.manifest.step
