"""Writes a checkpoint as a model folder. A pretrained model goes out as it came in, with its new weights."""

import itertools
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from meshwright.models import adapter_files
from meshwright.models.families import family_of
from meshwright.models.lora import DOWN
from meshwright.models.origin import Storage
from meshwright.models.recipes import undo_all
from meshwright.models.stored import DTYPE_NAMES, DTYPES, Entry
from meshwright.models.writing import in_shards, write_model, write_tensors
from meshwright.trainer.checkpoints.model import SavedModel
from meshwright.trainer.checkpoints.store import Notify, holds_checkpoint
from meshwright.trainer.data.cache import cache_entry

_SETTINGS = "tokenizer_config.json"


def write_export(model: SavedModel, folder: Path, dtype: str | None) -> None:
    """Holds one parameter at a time. Without a `dtype`, each tensor keeps its stored one."""
    settings = {"config.json": _as_json(_config(model, dtype))}
    _write_files(folder, dict(model.origin.files) | _tokenizer_files(model) | settings)
    storage = model.origin.storage or _usual_storage(model)
    entries = {key: _cast(entry, dtype) for key, entry in storage.entries.items()}
    tensors = itertools.chain(undo_all(storage.recipes, model.tensor), _untrained(model, storage))
    write_model(folder, entries if model.origin.storage else in_shards(entries), tensors)


def write_adapter(model: SavedModel, folder: Path, dtype: str | None) -> None:
    """It needs no base at hand."""
    lora, base = model.config.lora, model.checkpoint.manifest.base
    names = {name: name for name in sorted(model.adapter_names)}
    transposed = any(model.is_transposed(name.removesuffix(DOWN)) for name in names if name.endswith(DOWN))
    names |= {
        name: first for name, first in model.first_names().items() if name.rpartition(".")[0] in lora.modules_to_save
    }
    settings = adapter_files.adapter_settings(lora, model.base or (base.source if base else None), transposed)
    _write_files(folder, _tokenizer_files(model) | {adapter_files.SETTINGS: _as_json(settings)})
    tensors = {adapter_files.PREFIX + name: model.tensor(first) for name, first in names.items()}
    write_tensors(
        folder / adapter_files.WEIGHTS, {key: x.to(getattr(torch, dtype or "float32")) for key, x in tensors.items()}
    )


def model_folder(source: str, notify: Notify) -> str:
    """Where to read a pretrained model from. A run folder or a checkpoint is exported to the cache."""
    if not holds_checkpoint(Path(source).expanduser()):
        return source
    model = SavedModel.find(source, None, notify)
    notify(f"model.pretrained={source} is the checkpoint of step {model.checkpoint.step:,}.")
    key = repr(sorted(model.checkpoint.manifest.files.items())) + model.config.model_dump_json()
    return str(cache_entry("models", key, lambda folder: write_export(model, folder, "float32")))


def _write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)


def special_tokens(model: SavedModel) -> dict[str, str | None]:
    """A checkpoint that lacks its tokenizer's settings may still have the ids in the model's."""
    if (tokenizer := model.tokenizer) is None:
        return {"bos_token": None, "eos_token": None}
    found: dict[str, str | None] = {"bos_token": tokenizer.end_of_text, "eos_token": tokenizer.end_of_text}
    if model.config.pretrained and not tokenizer.files and model.tokenizer_name is None:
        ids = {name: model.config.args.get(f"{name}_id") for name in ("bos_token", "pad_token")}
        found |= {name: tokenizer.token(index) for name, index in ids.items() if isinstance(index, int) and index >= 0}
    return found | tokenizer.special_tokens


def _config(model: SavedModel, dtype: str | None) -> dict[str, Any]:
    source, tokens = model.origin.files.get("config.json"), special_tokens(model)
    index = model.tokenizer.index if model.tokenizer else lambda _: None
    ids = {f"{name}_id": index(tokens[name]) for name in ("bos_token", "eos_token")}
    family = family_of(model.config, trusted=False)
    described = family.exported_config(model.config, json.loads(source) if source else None, ids)
    return _with_dtype(described | {"dtype": dtype}, dtype) if dtype else described


def _with_dtype(settings: dict[str, Any], dtype: str) -> dict[str, Any]:
    parts = {key: _with_dtype(item, dtype) for key, item in settings.items() if isinstance(item, dict)}
    return settings | parts | {key: dtype for key in ("dtype", "torch_dtype") if key in settings}


def _tokenizer_files(model: SavedModel) -> dict[str, bytes]:
    if (tokenizer := model.tokenizer) is None:
        return {}
    files = {**tokenizer.files, "tokenizer.json": tokenizer.definition.encode()}
    is_its_own = model.config.pretrained is not None and model.tokenizer_name in (None, model.config.pretrained)
    if "chat_template.jinja" in files and "chat_template" in tokenizer.settings:  # some readers would take the latter
        files[_SETTINGS] = _as_json(tokenizer.settings | {"chat_template": files["chat_template.jinja"].decode()})
    if _SETTINGS in files and (is_its_own or "tokenizer_class" in tokenizer.settings):
        return files
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",  # which takes tokenizer.json as it is, whatever the model
        "model_input_names": ["input_ids", "attention_mask"],
        "model_max_length": model.config.n_positions,
        "clean_up_tokenization_spaces": False,
    }
    return files | {_SETTINGS: _as_json(settings | special_tokens(model) | tokenizer.settings)}


def _usual_storage(model: SavedModel) -> Storage:
    shapes = model.shapes | {name: tuple(buffer.shape) for name, buffer in model.buffers.items()}
    stored, recipes = family_of(model.config, trusted=False).usual_storage(model.config, shapes)
    dtypes = {key: DTYPE_NAMES[x.dtype] for name, x in model.buffers.items() for key in recipes[name].sources()}
    return Storage({key: Entry(shape, dtypes.get(key, "F32")) for key, shape in stored.items()}, list(recipes.items()))


def _untrained(model: SavedModel, storage: Storage) -> Iterator[tuple[str, Tensor]]:
    made = {key for _, recipe in storage.recipes for key in recipe.sources()}
    if model.origin.storage is None:
        return ((key, torch.zeros(entry.shape)) for key, entry in storage.entries.items() if key not in made)
    return ((key, model.unused(key)) for key in storage.entries if key not in made)


def _cast(entry: Entry, dtype: str | None) -> Entry:
    wanted = dtype is not None and DTYPES[entry.dtype].is_floating_point
    return entry._replace(dtype=DTYPE_NAMES[getattr(torch, str(dtype))]) if wanted else entry


def _as_json(content: dict[str, Any]) -> bytes:
    return json.dumps(content, indent=2).encode()
