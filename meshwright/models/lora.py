"""Low-rank adapters on a model's linear layers. The model's own parameters keep their names."""

import fnmatch
import math
from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from meshwright.conf.errors import ConfigError, suggest
from meshwright.conf.layout import LoraConfig
from meshwright.models.family import seed_of

DOWN, UP = ".lora_A.weight", ".lora_B.weight"  # after a layer's path, as PEFT names them


def add_adapters(model: nn.Module, lora: LoraConfig) -> None:
    """Freezes all else but `modules_to_save`."""
    assert lora.rank is not None
    model.requires_grad_(False)
    for path in matching(dict(model.named_modules()), lora.modules_to_save, "modules_to_save"):
        model.get_submodule(path).requires_grad_(True)
    for path in target_paths(model, lora.targets):
        layer: Any = model.get_submodule(path)
        inputs, outputs = layer.weight.shape if is_transposed(layer) else layer.weight.shape[::-1]
        layer.lora_dropout, layer.lora_scale = nn.Dropout(lora.dropout), lora.scale
        layer.lora_A = nn.Linear(inputs, lora.rank, bias=False, device="meta")
        layer.lora_B = nn.Linear(lora.rank, outputs, bias=False, device="meta")
        layer.register_forward_hook(_with_adapter)


def _with_adapter(layer: Any, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
    return output + layer.lora_B(layer.lora_A(layer.lora_dropout(args[0])) * layer.lora_scale)


def initial_value(name: str, shape: tuple[int, ...], seed: int) -> Tensor:
    """An adapter starts by adding nothing."""
    if name.endswith(UP):
        return torch.zeros(shape)
    bound = 1 / math.sqrt(shape[1])
    return torch.empty(shape).uniform_(-bound, bound, generator=torch.Generator().manual_seed(seed_of(seed, name)))


def target_paths(model: nn.Module, targets: Collection[str] | str | None) -> list[str]:
    uses = Counter(weight for _, weight in model.named_parameters(remove_duplicate=False))
    layers = {path: each for path, each in model.named_modules() if _is_linear(each, model) and uses[each.weight] == 1}
    if targets is None or targets == "all-linear":
        found = [path for path, layer in layers.items() if layer not in vocabulary_modules(model).values()]
        if not found:
            raise ConfigError("model.lora is set, but the model has no linear layer apart from its head.")
        return found
    return matching(layers, [targets] if isinstance(targets, str) else targets, "targets")


def matching(paths: Collection[str], names: Iterable[str], key: str) -> list[str]:
    """A name is a module's path, or its end, and may have wildcards."""
    found: set[str] = set()
    for name in names:
        if not (own := {path for path in paths if fnmatch.fnmatchcase(f".{path}", f"*.{name}")}):
            kind = "untied linear layer" if key == "targets" else "module"
            known = {path.rpartition(".")[2] for path in paths}
            raise ConfigError(f"model.lora.{key} has {name}, which is no {kind} of the model. {suggest(name, known)}")
        found |= own
    return [path for path in paths if path in found]


def shortest_targets(model: nn.Module, paths: Collection[str]) -> tuple[str, ...]:
    """The last names of these layers, if they select no other module."""
    names = tuple(dict.fromkeys(path.rpartition(".")[2] for path in paths))
    return names if {*matching(dict(model.named_modules()), names, "targets")} == {*paths} else tuple(paths)


def vocabulary_modules(model: nn.Module) -> dict[str, nn.Module]:
    """The table of tokens, and the head."""
    rows = max((each.num_embeddings for each in model.modules() if isinstance(each, nn.Embedding)), default=0)
    if hasattr(model, "get_output_embeddings"):
        ends = [getattr(model, f"get_{end}_embeddings")() for end in ("input", "output")]
        return {path: each for path, each in model.named_modules() if each in ends}
    outside = ((path, each) for path, each in model.named_modules() if not any(map(str.isdigit, path.split("."))))
    ends = [(path, each) for path, each in outside if isinstance(each, nn.Embedding | nn.Linear)]
    return {path: each for path, each in ends if len(each.weight) == rows or each is ends[-1][1]}


def is_transposed(layer: nn.Module) -> bool:
    """GPT-2's own layers in `transformers` hold (inputs, outputs)."""
    return type(layer).__name__ == "Conv1D"


def _is_linear(layer: nn.Module, model: nn.Module) -> bool:
    """A router returns more than its product, and torch's own attention never calls its last layer."""
    kind = type(layer).__name__
    if is_transposed(layer):
        return type(model).__module__.startswith("transformers.")
    return isinstance(layer, nn.Linear) and "Router" not in kind and kind != "NonDynamicallyQuantizableLinear"
