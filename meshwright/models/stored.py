"""Reads the files of a pretrained model's weights. They are mapped into memory, so only what is used is read."""

import functools
import zipfile
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

from meshwright.conf.errors import ConfigError
from meshwright.models.hub import find_file, read_json, require_file
from meshwright.models.recipes import Shape

SAFETENSORS = "model.safetensors"
DTYPES = {
    **{"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16},
    **{"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "U8": torch.uint8},
    **{"BOOL": torch.bool, "C64": torch.complex64, "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2},
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_KEY = "model.pretrained"


class Entry(NamedTuple):
    shape: Shape
    dtype: str  # as safetensors names it
    file: int = 0  # which of the model's files holds it

    @classmethod
    def of(cls, tensor: Tensor, file: int = 0) -> "Entry":
        return cls(tuple(tensor.shape), DTYPE_NAMES[tensor.dtype], file)


@dataclass(frozen=True)
class StoredTensors:
    paths: list[Path]
    entries: dict[str, Entry]
    _unmappable: dict[Path, Mapping[str, Tensor]] = field(default_factory=dict)  # of torch before 1.6; read once

    @classmethod
    def open(cls, source: str) -> "StoredTensors":
        return cls.of(f"{_KEY}={source}", _weight_files(source))

    @classmethod
    def of(cls, label: str, paths: Sequence[Path]) -> "StoredTensors":
        opened = cls([path.absolute() for path in paths], {})
        for number, path in enumerate(opened.paths):
            try:
                found = opened._list(number)
            except Exception as error:  # a pickle can fail in any way
                cause = f"is damaged ({str(error).partition(chr(10))[0][:200]}). Fetch it again"
                if path.suffix != ".safetensors":
                    cause = "is damaged, or holds something other than named tensors, which is never loaded"
                raise ConfigError(f"{label}: {path} {cause}.") from error
            if twice := found.keys() & opened.entries.keys():
                raise ConfigError(f"{label} has {min(twice)} in two of its files. Save the model again.")
            opened.entries.update(found)
        return opened

    def __reduce__(self) -> tuple[type, tuple[list[Path], dict[str, Entry]]]:
        return StoredTensors, (self.paths, self.entries)

    def reader(self) -> Callable[[str], Tensor]:
        """Gives a stored tensor by its key. A file stays mapped only while this or one of its tensors lives."""
        opened = functools.cache(self._open)
        return lambda key: opened(self.paths[self.entries[key].file])(key)

    def checksum(self, keys: Iterable[str]) -> int:
        """Of these tensors' values, however they are spread over files."""
        total = 0
        for key in sorted(keys):
            total = zlib.crc32(self.reader()(key).contiguous().view(-1).view(torch.uint8).numpy().data, total)
        return total

    def _open(self, path: Path) -> Callable[[str], Tensor]:
        if path.suffix == ".safetensors":
            return safe_open(path, "pt").get_tensor
        tensors = self._unpickle(path)
        return lambda key: tensors[key].detach()

    def _list(self, number: int) -> dict[str, Entry]:
        if (path := self.paths[number]).suffix != ".safetensors":
            return {key: Entry.of(tensor, number) for key, tensor in self._unpickle(path).items()}
        with safe_open(path, "pt") as file:
            slices = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118 (not a dict)
            return {key: Entry(tuple(each.get_shape()), each.get_dtype(), number) for key, each in slices.items()}

    def _unpickle(self, path: Path) -> Mapping[str, Tensor]:
        if zipfile.is_zipfile(path):
            return torch.load(path, "cpu", weights_only=True, mmap=True)
        if path not in self._unmappable:
            self._unmappable[path] = torch.load(path, "cpu", weights_only=True)
        return self._unmappable[path]


def _weight_files(source: str) -> list[Path]:
    for single in (SAFETENSORS, "pytorch_model.bin"):
        if (path := find_file(_KEY, source, single)) is not None:
            return [path]
        if (index := find_file(_KEY, source, f"{single}.index.json")) is not None:
            files = read_json(_KEY, index).get("weight_map")
            if not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
                raise ConfigError(f"{_KEY}={source}: {index} has no weight_map from tensors to files.")
            advice = f"Its {index.name} names that file, so fetch the model again."
            return [require_file(_KEY, source, name, advice) for name in sorted(set(files.values()))]
    return [
        require_file(_KEY, source, SAFETENSORS, "Nor has it a pytorch_model.bin, and only `plan` needs no weights.")
    ]
