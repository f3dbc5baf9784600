"""Turns the conversions that `transformers` applies as it loads into recipes, by running them without values."""

import copy
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from meshwright.conf.errors import ConfigError
from meshwright.models.family import Conversion, Shapes
from meshwright.models.recipes import Recipe, as_stored, joined
from meshwright.models.transformers.multimodal import text_prefixes

# Masks and tables that older releases stored, and that the models now compute.
_ONCE_STORED = (r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$", r"(attn|attention)\.(masked_bias|bias|causal_mask)$")


class _Traced(Tensor):
    """Has no values, and notes where they would come from."""

    recipe: Recipe

    @classmethod
    def of(cls, recipe: Recipe) -> "_Traced":
        traced: Any = recipe.stand_in().as_subclass(cls)
        traced.recipe = recipe
        return traced

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        first, rest, kwargs = args[0], args[1:], kwargs or {}
        if func in (torch.cat, torch.stack):
            dim = rest[0] if rest else kwargs.get("dim", 0)
            parts = [(each.unsqueeze(dim) if func is torch.stack else each).recipe for each in first]
            return cls.of(joined(parts, dim))
        if func.__name__ in ("contiguous", "clone", "to"):
            return first
        base = first.recipe.stand_in()

        def trace(result: Any) -> Any:
            if not isinstance(result, Tensor):
                return result
            if result._base is not base:
                raise ValueError(f"{func.__name__} computes new values")
            return cls.of(first.recipe.viewed_as(result))

        results = func(base, *rest, **kwargs)
        return tuple(map(trace, results)) if type(results) is tuple else trace(results)


@torch.inference_mode(False)  # in which a view would not know its base
def convert(model: Any, stored: Shapes, multimodal: bool) -> Conversion:
    """Follows `convert_and_load_state_dict_in_model`, which itself needs all of the values."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

    rules, wanted, prefix = get_model_conversion_mapping(model), model.state_dict(), model.base_model_prefix
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    recipes: dict[str, Recipe] = {}
    collecting, unmatched = {}, {}
    for key in sorted(stored, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, prefix, wanted)
        if name not in wanted and key in wanted:
            name, pattern = key, None
        if name not in wanted:
            unmatched[key] = name
        elif pattern is None:
            recipes.setdefault(name, as_stored(key, stored[key]))
        else:
            if name not in collecting:
                collecting[name] = copy.deepcopy(by_pattern[pattern])
            collecting[name].add_tensor(name, key, pattern, _Traced.of(as_stored(key, stored[key])))
    for name, converter in collecting.items():
        recipes |= _run(converter, name, model, wanted)
    for name, row in _rows_zeroed_on_load(model).items():
        if name in recipes:
            recipes[name] = Recipe("row_zeroed", recipes[name].shape, (recipes[name],), at=row)

    ignored = [*_ONCE_STORED, *(model._keys_to_ignore_on_load_unexpected or ())]
    computed, text = dict(model.named_buffers(remove_duplicate=False)), text_prefixes(model) if multimodal else ("",)
    spare = {
        key
        for key, name in unmatched.items()
        if _matches(name, ignored) or name in computed or f"{prefix}.{name}" in computed or not name.startswith(text)
    }
    never_stored = [*(model._keys_to_ignore_on_load_missing or ()), *(model._keys_to_ignore_on_save or ())]
    frozen = (name for name, weight in model.named_parameters() if not weight.requires_grad)
    return Conversion(recipes, spare, optional={name for name in frozen if _matches(name, never_stored)})


def saved_shapes(model: Any, tensors: Shapes) -> Shapes:
    """Of what `save_pretrained` would write."""
    from transformers.core_model_loading import revert_weight_conversion

    stand_ins = {name: torch.empty(shape, device="meta") for name, shape in tensors.items()}
    return {key: tuple(each.shape) for key, each in revert_weight_conversion(model, stand_ins).items()}


def _run(converter: Any, name: str, model: Any, wanted: Mapping[str, Tensor]) -> dict[str, Recipe]:
    sources = min(converter.layer_targets[name])
    try:
        results = converter.convert(name, model=model, config=model.config)
        if homeless := results.keys() - wanted.keys():
            raise ValueError(f"the model has no {min(homeless)}")
        return {target: (each[0] if isinstance(each, list) else each).recipe for target, each in results.items()}
    except Exception as error:  # each conversion checks its inputs in its own way
        raise ConfigError(
            f"model.pretrained: {name} cannot be made from the stored {sources} and those that go with it ({error}). "
            "Use the model and settings that saved them."
        ) from error


def _rows_zeroed_on_load(model: Any) -> dict[str, int]:
    """`from_pretrained` initialises what it has not loaded, and a careless family clears a loaded padding row too."""
    tables = {
        name: module.padding_idx
        for name, module in model.named_modules()
        if type(module) is nn.Embedding and module.padding_idx is not None
    }
    if not tables:
        return {}
    probe: Any = nn.Embedding.from_pretrained(torch.ones(2, 1), padding_idx=0)
    probe.weight._is_hf_initialized = True
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        model._init_weights(probe)
    if probe.weight.flatten().tolist() != [0, 1]:
        return {}
    rows = {model.get_submodule(name).weight: row for name, row in tables.items()}
    return {name: rows[weight] for name, weight in model.named_parameters(remove_duplicate=False) if weight in rows}


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(re.search(pattern, name) for pattern in patterns)
