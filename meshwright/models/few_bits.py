"""Decides which frozen parameters are held in few bits: as their files have them, or by `model.quantize`."""

import fnmatch
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from meshwright.conf.errors import ConfigError
from meshwright.conf.layout import ModelConfig
from meshwright.formats import MXFP4_BLOCK, Coded, Format, nf4_format, quantised_to_nf4
from meshwright.models import lora
from meshwright.models.expert_adapters import routed_experts, stacks_of
from meshwright.models.families import family_of
from meshwright.models.family import ModelSource, initial_regions, structure
from meshwright.models.hub import read_config
from meshwright.models.quantised_files import fp8_format, published_form, quantization_of
from meshwright.models.recipes import Recipe, Region, Shape
from meshwright.models.stored import StoredTensors, has_weights_at_hand

Quantised = Mapping[str, bool]  # the parameters under `model.quantize`, and whether each has its inputs first


@dataclass(frozen=True)
class CodedSource:
    """Its weights are the decoded ones. In its skeleton, each parameter that is held in few bits has a `format`."""

    base: ModelSource
    formats: Mapping[str, Format]
    quantised: Quantised = field(default_factory=dict)  # the other `formats` are those of the files
    recipes: Mapping[str, Recipe] = field(default_factory=dict)
    stored: StoredTensors | None = None

    def skeleton(self) -> nn.Module:
        model = self.base.skeleton()
        for name, form in self.formats.items():
            vars(model.get_parameter(name))["format"] = form
        return model

    def initial_weight(self, name: str, shape: Shape) -> Tensor:
        weight = self.base.initial_weight(name, shape)
        return as_nf4(weight, self.quantised[name]).decoded().contiguous() if name in self.quantised else weight

    def initial_regions(self, name: str, shape: Shape, regions: Sequence[Region]) -> list[Tensor]:
        if name not in self.quantised:
            return initial_regions(self.base, name, shape, regions)
        whole = self.initial_weight(name, shape)
        return [whole[region] for region in regions]

    def coded_regions(self, name: str, shape: Shape, regions: Sequence[Region]) -> list[tuple[Tensor, Tensor]]:
        """Each one's codes, and a scale for each of them."""
        if name in self.quantised:
            (whole,) = initial_regions(self.base, name, shape, [tuple(slice(0, length) for length in shape)])
            coded = as_nf4(whole, self.quantised[name])
            scales = coded.spread_scales()
            return [(coded.codes[region], scales[region]) for region in regions]
        assert self.stored is not None
        read, recipe = self.stored.code_reader(), self.recipes[name]
        return [
            (
                recipe.read(lambda key: read(key).codes, region),
                recipe.read(lambda key: read(key).spread_scales(), region),
            )
            for region in regions
        ]


def as_nf4(weight: Tensor, inputs_first: bool) -> Coded:
    """Blocks run along the inputs."""
    return quantised_to_nf4(weight.mT).transposed() if inputs_first else quantised_to_nf4(weight)


def in_few_bits(
    config: ModelConfig,
    source: ModelSource,
    stored: StoredTensors | None = None,
    recipes: Mapping[str, Recipe] | None = None,
    quantised: Quantised | None = None,
) -> ModelSource:
    """`recipes` has the parameters that come from `stored`. Without those, which only a plan can do, config.json tells.

    `quantised` is a checkpoint's, whatever trains now.
    """
    is_published = stored.codes if stored else recipes is None and quantization_of(read_config(config.source))
    if not (is_published or config.quantize):
        return source
    model = structure(source)
    frozen = {name for name, weight in model.named_parameters() if not weight.requires_grad}
    frozen -= {name for name in frozen if name.rpartition(".")[0] in config.lora.modules_to_save}  # an adapter's own
    found = (
        _formats_in_files(stored, recipes or {}) if stored else _usual_formats(config, model) if is_published else {}
    )
    formats = {name: form for name, form in found.items() if name in frozen}
    if quantised is None:
        quantised = _to_quantise(config, model, frozen, formats) if config.quantize else {}
    for name, inputs_first in quantised.items():
        formats[name] = _nf4_format(tuple(model.get_parameter(name).shape), inputs_first)
    return CodedSource(source, formats, quantised, recipes or {}, stored)


def planned_in_few_bits(config: ModelConfig, source: ModelSource) -> ModelSource:
    """`source` has no stored weights. The files of a quantised model say how it is held, where they are at hand."""
    if not (config.source and quantization_of(read_config(config.source)) and has_weights_at_hand(config.source)):
        return in_few_bits(config, source)
    stored, family = StoredTensors.open(config.source), family_of(config)
    shapes = {key: entry.shape for key, entry in stored.entries.items()}
    return in_few_bits(
        config, source, stored, family.convert(config, structure(family.open(config, 0)), shapes).recipes
    )


def _to_quantise(
    config: ModelConfig, model: nn.Module, frozen: Collection[str], held: Mapping[str, Format]
) -> Quantised:
    """A weight that is in four bits already would only lose by it."""
    matrices = {name: flipped for name, flipped in _matrices(model).items() if name in frozen}
    if not matrices:
        raise ConfigError(
            f"model.quantize={config.quantize} holds frozen linear layers in four bits, and the model has none. "
            "Set model.lora.rank, as experiment=chat_qlora does, or model.freeze."
        )
    return {name: flipped for name, flipped in matrices.items() if name not in held or held[name].bits > 4}


def _matrices(model: nn.Module) -> dict[str, bool]:
    """Of the experts, and the linear layers but the head and the adapters. Each with whether its inputs come first."""
    ends = lora.vocabulary_modules(model)
    layers = (path for path in lora.linear_layers(model) if path not in ends and ".lora_" not in path)
    found = {f"{path}.weight": lora.is_transposed(model.get_submodule(path)) for path in layers}
    for path, experts in routed_experts(model).items():
        inputs_first = getattr(experts, "is_transposed", True)  # those that do not say multiply from the right
        found |= {f"{path}.{name}": inputs_first for name in stacks_of(experts)}
    return found


def _nf4_format(shape: Shape, inputs_first: bool) -> Format:
    if not inputs_first:
        return nf4_format(shape)
    return Format("nf4", (*[1] * (len(shape) - 2), nf4_format(shape[:-1]).block[-1], 1))


def _usual_formats(config: ModelConfig, model: nn.Module) -> dict[str, Format]:
    """What the files of such a model hold in few bits, as a rule."""
    settings = read_config(config.source)
    form, described = published_form(f"model.pretrained={config.pretrained}", settings), quantization_of(settings)
    left_out: Any = described.get("modules_to_not_convert") or described.get("llm_int8_skip_modules") or ()
    formats = {}
    for name, inputs_first in _matrices(model).items():
        shape = tuple(model.get_parameter(name).shape)
        if any(fnmatch.fnmatchcase(f".{name}", f"*.{pattern}.*") for pattern in left_out):
            continue
        if form == "fp8":
            formats[name] = fp8_format(shape, tuple(described["weight_block_size"]))
        elif form == "nf4":
            formats[name] = _nf4_format(shape, inputs_first)
        elif len(shape) == 3:
            formats[name] = Format("mxfp4", (1, math.gcd(MXFP4_BLOCK, shape[1]), 1))
    return formats


def _formats_in_files(stored: StoredTensors, recipes: Mapping[str, Recipe]) -> dict[str, Format]:
    found = {name: _format_of(recipe, stored) for name, recipe in recipes.items()}
    return {name: form for name, form in found.items() if form is not None and len(form.block) > 1}


def _format_of(recipe: Recipe, stored: StoredTensors) -> Format | None:
    """None unless it is made of coded tensors alone, and only in ways that keep their blocks."""
    if recipe.kind == "stored":
        return stored.codes[recipe.key].format if recipe.key in stored.codes else None
    parts = [form for part in recipe.parts if (form := _format_of(part, stored)) is not None]
    if len(parts) < len(recipe.parts) or len({(form.name, form.rounding) for form in parts}) != 1:
        return None
    if recipe.kind == "joined":
        return parts[0]._replace(block=tuple(math.gcd(*sizes) for sizes in zip(*(x.block for x in parts), strict=True)))
    block = _block_of_view(recipe, parts[0].block) if recipe.kind == "viewed" else None
    return None if block is None else parts[0]._replace(block=block)


def _block_of_view(view: Recipe, block: Shape) -> Shape | None:
    """For a view that only permutes, slices and adds dims."""
    whole = view.parts[0].stand_in()
    starts = [int(each) for each in torch.unravel_index(torch.tensor(view.at), whole.shape)]
    dims, found = {stride: dim for dim, stride in enumerate(whole.stride()) if whole.shape[dim] > 1}, []
    for size, stride in zip(view.shape, view.strides, strict=True):
        if size == 1:
            found.append(1)
        elif (dim := dims.pop(stride, None)) is None or starts[dim] + size > whole.shape[dim]:
            return None
        else:
            found.append(math.gcd(block[dim], starts[dim], size))
    return tuple(found)
