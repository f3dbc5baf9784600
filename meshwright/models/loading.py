"""Fills a model from stored tensors. Each of them is used, set aside with a notice, or refused."""

import fnmatch
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from meshwright.conf.errors import ConfigError
from meshwright.conf.layout import ModelConfig
from meshwright.models.families import describe_model, family_of
from meshwright.models.family import Conversion, ModelSource, Shapes, initial_regions, structure
from meshwright.models.hub import SETTINGS_FILES, find_files, read_config, tokenizer_files
from meshwright.models.origin import Origin, Storage, persistent_buffers, with_buffers
from meshwright.models.recipes import Recipe, Region, Shape
from meshwright.models.stored import ReadWhenNeeded, StoredTensors
from meshwright.models.tying import with_both_ends

_UNQUANTISED = ("F64", "F32", "F16", "BF16")


@dataclass(frozen=True)
class LoadedSource:
    """A model with saved buffers, and with stored weights for the parameters that have a recipe."""

    drawn: ModelSource
    buffers: Mapping[str, Tensor]
    recipes: Mapping[str, Recipe] = field(default_factory=dict)
    stored: StoredTensors | None = None

    def skeleton(self) -> nn.Module:
        return with_buffers(self.drawn.skeleton(), self.buffers)

    def initial_weight(self, name: str, shape: Shape) -> Tensor:
        (whole,) = self.initial_regions(name, shape, [tuple(slice(0, length) for length in shape)])
        return whole.to(torch.float32, memory_format=torch.contiguous_format, copy=True)

    def initial_regions(self, name: str, shape: Shape, regions: Sequence[Region]) -> list[Tensor]:
        """They may be views of the files, in the stored dtype."""
        if self.stored is None or name not in self.recipes:
            return initial_regions(self.drawn, name, shape, regions)
        read = self.stored.reader()
        return [self.recipes[name].read(read, region) for region in regions]


def load_pretrained(config: ModelConfig, drawn: ModelSource) -> tuple[LoadedSource, Origin, list[str]]:
    """Also gives the notices. Of the weights, it reads only those that are stored twice."""
    assert config.source is not None
    stored, skeleton = StoredTensors.open(config.source), structure(drawn)
    shapes, read = {key: entry.shape for key, entry in stored.entries.items()}, stored.reader()
    conversion = _with_added_tokens(config, skeleton, family_of(config).convert(config, skeleton, shapes))
    weights = list(_match_parameters(config, skeleton, conversion, stored))
    own_buffers = persistent_buffers(skeleton)
    kept = [(name, conversion.recipes[name]) for name in own_buffers if name in conversion.recipes]
    for name, recipe in kept:
        _check_shape(config, name, own_buffers[name], recipe)
    buffers = own_buffers | {name: recipe.read(read).clone() for name, recipe in kept}

    unused = shapes.keys() - {key for _, recipe in weights + kept for key in recipe.sources()}
    spare = {
        key
        for key in unused
        if key in conversion.spare or any(fnmatch.fnmatchcase(key, pattern) for pattern in config.unused_tensors)
    }
    cut = _left_out_by_args(config, shapes, unused - spare)
    if refused := unused - spare - cut:
        raise ConfigError(
            f"model.pretrained={config.pretrained} stores {_listed(refused)}, which the model has no place for. Use "
            f"the model and settings that saved it, or set it aside: 'model.unused_tensors=[{_pattern(refused)}]'."
        )
    said = {
        "stores {}, which training does not use. Exports keep the stored values.": spare,
        "stores {}, which model.args leave out of the model and of its exports.": cut,
        "lacks the buffer {}, so the constructor's values are used.": own_buffers.keys() - dict(kept).keys(),
        "has a padding row in {}, which starts at zero, as transformers loads it.": {
            name for name, recipe in weights if recipe.kind == "row_zeroed"
        },
    }
    grown = {key: recipe.shape for _, recipe in weights if recipe.kind == "grown" for key in recipe.sources()}
    larger = {key for key, shape in grown.items() if shape > shapes[key]}
    said[f"has fewer than {config.vocab_size or 0:,} tokens, so {{}} gains rows, which start as the mean."] = larger
    notices = [f"{config.pretrained} {text.format(_listed(names))}" for text, names in said.items() if names]
    entries = {key: x._replace(shape=grown.get(key, x.shape)) for key, x in stored.entries.items() if key not in cut}
    storage = Storage(entries, weights + kept)
    origin = Origin(buffers, storage, ReadWhenNeeded(stored, tuple(sorted(spare))), _settings_files(config.source))
    return LoadedSource(drawn, buffers, dict(reversed(weights)), stored), origin, notices


def _with_added_tokens(config: ModelConfig, skeleton: nn.Module, conversion: Conversion) -> Conversion:
    """A stored adapter may also have been trained on fewer rows than the model has."""
    theirs, recipes = read_config(config.source), with_both_ends(conversion.recipes, skeleton, config.source)
    rows = (theirs.get("text_config") or theirs).get("vocab_size", 0)
    for name, weight in skeleton.named_parameters(remove_duplicate=False):
        old = recipes.get(name)
        is_table = old and old.kind in ("stored", "row_zeroed") and old.shape == (rows, *weight.shape[1:])
        is_resized = len(weight) > rows or (len(weight) < rows and config.lora.pretrained is not None)
        if old and is_table and len(weight) == config.vocab_size and is_resized:
            recipes[name] = Recipe("grown", tuple(weight.shape), (old,))
    return replace(conversion, recipes=recipes)


def _match_parameters(
    config: ModelConfig, skeleton: nn.Module, conversion: Conversion, stored: StoredTensors
) -> Iterator[tuple[str, Recipe]]:
    """A tied weight may be stored under any of its names, or under several."""
    spellings = defaultdict[nn.Parameter, list[str]](list)
    for name, weight in skeleton.named_parameters(remove_duplicate=False):
        spellings[weight].append(name)
    for weight, names in spellings.items():
        found = {name: conversion.recipes[name] for name in names if name in conversion.recipes}
        if not found and names[0] not in conversion.optional:
            _check_shape(config, names[0], weight, None)
        for name, recipe in found.items():
            _check_shape(config, name, weight, recipe)
            for key in recipe.sources():
                if (dtype := stored.entries[key].dtype) not in _UNQUANTISED:
                    raise ConfigError(
                        f"model.pretrained={config.pretrained} has {key} in {dtype}, and its config.json does not say "
                        "how that is quantised. Name the model in floating point."
                    )
            first = next(iter(found))
            if name != first and not recipe.read(stored.reader()).equal(found[first].read(stored.reader())):
                raise ConfigError(
                    f"model.pretrained={config.pretrained} stores different values for {name} and {first}, but the "
                    "model ties them. Untie them to use both: in a model of transformers, that is "
                    "model.args.tie_word_embeddings=false."
                )
            yield names[0], recipe


def _check_shape(config: ModelConfig, name: str, tensor: Tensor, recipe: Recipe | None) -> None:
    if recipe is None or recipe.shape != tuple(tensor.shape):
        raise ConfigError(
            f"model.pretrained={config.pretrained}: the model calls for {name} of shape {tuple(tensor.shape)}, but the "
            f"weights have {recipe.shape if recipe else 'none'}. Use the model and settings that saved them."
        )


def _left_out_by_args(config: ModelConfig, shapes: Shapes, unused: set[str]) -> set[str]:
    """Those that the model would use as its own config.json describes it, such as the layers past a lower count."""
    family = family_of(config, trusted=False)
    if not unused or not config.args or family.rebuild(config) is None:
        return set()
    try:
        plain = family.settle(describe_model(config.replace(args={}), None), config.vocab_size or 0)
    except ConfigError:  # it is no model without the args
        return set()
    recipes = family.convert(plain, structure(family.open(plain, seed=0)), shapes).recipes
    return unused & {key for recipe in recipes.values() for key in recipe.sources()}


def _settings_files(source: str) -> dict[str, bytes]:
    """With the tokenizer's files, if it is in a form that no run could have taken it from."""
    key = "model.pretrained"
    found = find_files(key, source, (*SETTINGS_FILES, "tokenizer.json"))
    tokenizer = {} if found.pop("tokenizer.json", None) else tokenizer_files(key, source)
    return {name: path.read_bytes() for name, path in found.items()} | tokenizer


def _listed(names: Collection[str]) -> str:
    return min(names) + (f" and {len(names) - 1:,} more" if len(names) > 1 else "")


def _pattern(keys: Collection[str]) -> str:
    patterns = {".".join("*" if part.isdigit() else part for part in key.split(".")) for key in keys}
    return ",".join(sorted(patterns)[:6]) + (",..." if len(patterns) > 6 else "")
