"""Fits a model and a stored adapter to each other, so that they compute what they do in PEFT."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor, nn

from meshwright.conf.errors import ConfigError
from meshwright.conf.layout import LoraConfig, ModelConfig
from meshwright.models import expert_adapters, lora
from meshwright.models.adapter_files import StoredAdapter
from meshwright.models.family import ModelSource, structure
from meshwright.models.tying import first_names, is_stored_tied, is_tied, table_and_head, with_text_args


def shaped_for_lora(config: ModelConfig, model: nn.Module) -> ModelConfig:
    """A pretrained model is untied if LoRA treats its table and its head apart, and takes an adapter's vocabulary."""
    ends = table_and_head(model)
    if ends is None or config.pretrained is None:
        return config
    apart = any(lora.is_named(path, config.lora.targets) for path in ends)
    if config.lora.pretrained is not None:
        adapter = StoredAdapter.open(config.lora.pretrained)
        apart = is_tied(model) and _treats_apart(adapter, ends, config.lora)
        stored = {**adapter.copies, **adapter.tensors}
        rows = [len(stored[f"{path}.weight"]) for path in ends if f"{path}.weight" in stored]
        if rows and rows[0] != config.vocab_size:
            config = with_text_args(config, vocab_size=rows[0]).replace(vocab_size=rows[0])
    return with_text_args(config, tie_word_embeddings=False) if apart and is_tied(model) else config


def _treats_apart(adapter: StoredAdapter, ends: tuple[str, str], given: LoraConfig) -> bool:
    """PEFT gives each module of `modules_to_save` a copy of its weight."""
    if {*adapter.targets} & {*ends}:
        if adapter.keeps_ties:
            raise ConfigError(
                f"model.lora.pretrained={given.pretrained} has ensure_weight_tying=True, so that its table and its "
                "head share one adapter, but only plain LoRA is trained."
            )
        return True
    saved = [adapter.tensors[f"{path}.weight"] for path in ends if f"{path}.weight" in adapter.tensors]
    return not torch.equal(*saved) if len(saved) == 2 else bool(saved) and not adapter.keeps_ties


def with_stacks_named(adapter: StoredAdapter, model: nn.Module) -> StoredAdapter:
    """With the adapters of routed experts under our names, and in our shapes."""
    return replace(adapter, tensors=expert_adapters.from_files(model, adapter.tensors, adapter.parameters))


def with_copies_settled(
    adapter: StoredAdapter, config: ModelConfig, base: ModelSource, has_weights: bool
) -> StoredAdapter:
    """A copy that equals the base's weight is dropped. Any other is in no base, so its module trains whole."""
    model, copies = structure(base), dict(adapter.copies)
    ends = [f"{path}.weight" for path in table_and_head(model) or ()]
    shared = [copies[name] for name in ends if name in copies]
    if shared and is_stored_tied(config.source):
        copies |= dict.fromkeys(ends, shared[-1])
    weights, first = dict(model.named_parameters(remove_duplicate=False)), first_names(model)

    def is_in_base(name: str) -> bool:
        if name not in weights or weights[name].shape != copies[name].shape:
            return False
        return not has_weights or copies[name].equal(base.initial_weight(first[name], tuple(copies[name].shape)))

    other = {name: copy for name, copy in copies.items() if not is_in_base(name)}
    return replace(adapter, tensors=other | dict(adapter.tensors), copies={})


def merged_into_whole(adapter: StoredAdapter, whole: list[str], base: ModelSource) -> StoredAdapter:
    """A module that trains whole has no adapter, so it starts with its stored one merged in."""
    model, tensors = structure(base), dict(adapter.tensors)
    for path in (path for path in adapter.targets if path in whole):
        name, layer = f"{path}.weight", model.get_submodule(path)
        parts = {part: tensors.pop(path + part) for part in lora.PARTS if path + part in tensors}
        start = tensors.get(name)
        if start is None:
            start = base.initial_weight(name, tuple(model.get_parameter(name).shape))
        change = lora.change_of(parts, lora.is_transposed(layer)) if len(parts) == 2 else None
        if change is None or change.shape != start.shape:
            raise ConfigError(f"model.lora.pretrained has an adapter on {path} that does not fit the model's weight.")
        tensors[name] = start + change * (adapter.alpha / adapter.rank)
    return replace(adapter, tensors=tensors)


def settings_of(given: LoraConfig, adapter: StoredAdapter, model: nn.Module) -> LoraConfig:
    foreign = {*adapter.targets, *adapter.whole_modules} - dict(model.named_modules()).keys()
    stacks = expert_adapters.all_stacks(model)
    for name in adapter.parameters:
        if not any(expert_adapters.is_named(stack, name) for stack in stacks):
            raise ConfigError(
                f"model.lora.pretrained={given.pretrained} has {name} in target_parameters, and of parameters only the "
                "stacks of routed experts can be adapted."
            )
    if one := min((path for path in foreign if ".experts." in path), default=None):
        raise ConfigError(
            f"model.lora.pretrained={given.pretrained} adapts {one}, from when each of the routed experts was a "
            "module. Load it in today's PEFT and save it again, which stacks them."
        )
    if foreign:
        raise ConfigError(f"model.lora.pretrained={given.pretrained} adapts {min(foreign)}, which the model lacks.")
    typed = None if given.targets is None else {*lora.target_paths(model, given.targets)} - {*given.modules_to_save}
    ours = {"rank": given.rank, "alpha": given.alpha, "targets": typed}
    theirs = {"rank": adapter.rank, "alpha": adapter.alpha, "targets": {*adapter.targets} - {*given.modules_to_save}}
    ours |= {"experts": {*expert_adapters.targeted(model, given.experts)} or None, "gate_up_rank": given.gate_up_rank}
    theirs |= {"experts": {*adapter.stacks}, "gate_up_rank": adapter.gate_up_rank}
    differing = [key for key in ours if ours[key] not in (None, theirs[key])]
    if differing:
        raise ConfigError(
            f"model.lora.{differing[0]} is not that of model.lora.pretrained={given.pretrained}. Leave it unset."
        )
    whole = (*given.modules_to_save, *adapter.whole_modules)
    given = given.replace(experts=tuple(adapter.stacks), gate_up_rank=adapter.gate_up_rank)
    return given.replace(rank=adapter.rank, alpha=float(adapter.alpha), targets=adapter.targets, modules_to_save=whole)


def starting_values(adapter: StoredAdapter, adapted: nn.Module, source: str | None) -> Mapping[str, Tensor]:
    """Its tensors, under the first name of each weight."""
    label, found = f"model.lora.pretrained={source}", dict[str, Tensor]()
    weights, first = dict(adapted.named_parameters(remove_duplicate=False)), first_names(adapted)
    for name in sorted({*adapter.tensors, *(name for name in weights if name.endswith(lora.PARTS))}):
        theirs, ours = (tuple(each[name].shape) if name in each else "none" for each in (adapter.tensors, weights))
        if theirs != ours:
            raise ConfigError(
                f"{label}: for {name}, it has {theirs} and the model {ours}. Name the model that it tunes."
            )
        if not torch.equal(found.setdefault(first[name], adapter.tensors[name]), adapter.tensors[name]):
            raise ConfigError(f"{label} has other values for {name} than for the weight that the model ties it to.")
    return found
