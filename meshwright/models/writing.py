"""Writes safetensors files a tensor at a time. Their own library wants all of a file's tensors at once."""

import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from meshwright.conf.errors import ConfigError
from meshwright.models.stored import DTYPES, SAFETENSORS, Entry

_SHARD_BYTES = 5 * 10**9


def in_shards(entries: Mapping[str, Entry]) -> dict[str, Entry]:
    """Spreads tensors that no file holds yet over files of a usual size."""
    spread, file, filled = {}, 0, 0
    for key, entry in entries.items():
        if filled and filled + _size(entry) > _SHARD_BYTES:
            file, filled = file + 1, 0
        spread[key], filled = entry._replace(file=file), filled + _size(entry)
    return spread


def write_model(folder: Path, entries: Mapping[str, Entry], tensors: Iterable[tuple[str, Tensor]]) -> None:
    """One file, or numbered shards with their index."""
    files = sorted({entry.file for entry in entries.values()})
    names = {file: f"model-{number:05d}-of-{len(files):05d}.safetensors" for number, file in enumerate(files, 1)}
    if len(files) == 1:
        names = {files[0]: SAFETENSORS}
    else:
        weight_map = {key: names[entry.file] for key, entry in sorted(entries.items())}
        index = {"metadata": {"total_size": sum(map(_size, entries.values()))}, "weight_map": weight_map}
        (folder / f"{SAFETENSORS}.index.json").write_text(json.dumps(index, indent=2))
    _write({file: folder / name for file, name in names.items()}, entries, tensors)


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """Unlike the library's, it takes tensors that share memory."""
    _write({0: path}, {key: Entry.of(tensor) for key, tensor in tensors.items()}, tensors.items())


def _write(paths: Mapping[int, Path], entries: Mapping[str, Entry], tensors: Iterable[tuple[str, Tensor]]) -> None:
    """The tensors may come in any order. Each is cast to its entry's dtype."""
    starts: dict[str, int] = {}
    for number, path in paths.items():
        starts |= _write_header(path, {key: entry for key, entry in entries.items() if entry.file == number})
    for key, tensor in tensors:
        cast = tensor.to(DTYPES[entries[key].dtype]).reshape(entries[key].shape).contiguous()
        if cast.dtype == torch.float16 != tensor.dtype and (cast.isinf() & tensor.isfinite()).any():
            raise ConfigError(f"{key} has values too large for float16. Export with --dtype float32 or bfloat16.")
        with paths[entries[key].file].open("r+b") as file:
            file.seek(starts.pop(key))
            file.write(cast.view(-1).view(torch.uint8).numpy().data)
    if starts:
        raise ConfigError(f"The checkpoint has no values for the stored tensor {min(starts)}.")


def _write_header(path: Path, entries: Mapping[str, Entry]) -> dict[str, int]:
    """Gives each tensor's position in the file. The widest dtypes come first, so that all are aligned."""
    listed: dict[str, Any] = {}
    end = 0
    for key, entry in sorted(entries.items(), key=lambda item: -DTYPES[item[1].dtype].itemsize):
        listed[key] = {"dtype": entry.dtype, "shape": entry.shape, "data_offsets": (end, end := end + _size(entry))}
    header = json.dumps({"__metadata__": {"format": "pt"}} | listed).encode()
    header += b" " * (-len(header) % 8)
    path.write_bytes(len(header).to_bytes(8, "little") + header)
    return {key: 8 + len(header) + item["data_offsets"][0] for key, item in listed.items()}


def _size(entry: Entry) -> int:
    return math.prod(entry.shape) * DTYPES[entry.dtype].itemsize
