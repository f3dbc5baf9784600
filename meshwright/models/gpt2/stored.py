"""Reads GPT-2 from a Hugging Face name or folder, and writes it in their form."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from meshwright.conf.errors import ConfigError
from meshwright.conf.layout import ModelConfig
from meshwright.models.family import Weights
from meshwright.models.hub import read_json, require_file
from meshwright.models.stored import stored_tensors

# Our module name in a block -> theirs. Their projections are stored (inputs, outputs), and c_attn holds q, k and v.
_PROJECTIONS = {
    "attn.q": "attn.c_attn",
    "attn.k": "attn.c_attn",
    "attn.v": "attn.c_attn",
    "attn.out": "attn.c_proj",
    "mlp.up": "mlp.c_fc",
    "mlp.down": "mlp.c_proj",
}
_SHAPE_DEFAULTS = {"n_layer": 12, "n_head": 12, "n_embd": 768, "n_positions": 1024, "vocab_size": 50257}
# Settings that would change the maths, with the values that our GPT-2 computes. The first is their default.
_SUPPORTED: dict[str, tuple[Any, ...]] = {
    "model_type": ("gpt2",),
    "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "add_cross_attention": (False,),
    "tie_word_embeddings": (True,),
}


def pretrained_config(config: ModelConfig) -> ModelConfig:
    """`config` with the shape of the model that it names."""
    assert config.pretrained is not None
    path = require_file("model.pretrained", config.pretrained, "config.json", "Name a saved GPT-2 model.")
    theirs = read_json("model.pretrained", path)
    shape = {key: theirs.get(key, default) for key, default in _SHAPE_DEFAULTS.items()}
    for key, values in (_SUPPORTED | {"n_inner": (None, 4 * shape["n_embd"])}).items():
        if theirs.get(key, values[0]) not in values:
            raise ConfigError(
                f"model.pretrained={config.pretrained} has {key}={theirs[key]}. Name a GPT-2 with {key}={values[0]}."
            )
    return config.replace(**shape, bias=True, layer_norm_eps=theirs.get("layer_norm_epsilon", 1e-5))


@dataclass(frozen=True)
class PretrainedWeights:
    """Where each stored tensor lies: its name without the `transformer.` prefix -> (file, key)."""

    tensors: dict[str, tuple[Path, str]]

    @classmethod
    def open(cls, source: str, skeleton: nn.Module) -> "PretrainedWeights":
        """Finds the weight files, and checks that they hold every parameter of `skeleton`."""
        tensors, shapes = {}, {}
        for key, (path, shape) in stored_tensors(source).items():
            tensors[key.removeprefix("transformer.")] = (path, key)
            shapes[key.removeprefix("transformer.")] = shape
        for name, parameter in skeleton.named_parameters():
            theirs, transposed, third = stored_as(name)
            expected = (parameter.shape[0] * (1 if third is None else 3), *parameter.shape[1:])
            expected = expected[::-1] if transposed else expected
            if shapes.get(theirs) != expected:
                raise ConfigError(
                    f"model.pretrained={source}: its config.json calls for {theirs} of shape {expected}, but the "
                    f"weights have {shapes.get(theirs, 'none')}. Use the config that was saved with them."
                )
        return cls(tensors)

    def read(self, name: str) -> Tensor:
        theirs, transposed, third = stored_as(name)
        path, key = self.tensors[theirs]
        with safe_open(path, "pt") as stored:
            value = stored.get_tensor(key)
        value = value.t() if transposed else value
        return (value if third is None else value.chunk(3)[third]).float().contiguous()


def stored_as(name: str) -> tuple[str, bool, int | None]:
    """For our parameter: Hugging Face's name, whether they transpose it, and which third of their tensor it is."""
    for ours, theirs in _PROJECTIONS.items():
        if f".{ours}." in name:
            third = "qkv".index(ours[-1]) if theirs.endswith("c_attn") else None
            return name.replace(f".{ours}.", f".{theirs}."), name.endswith("weight"), third
    return name, False, None


def exported_config(config: ModelConfig, end_of_text_id: int | None) -> dict[str, Any]:
    """The content of their config.json."""
    return {
        "architectures": ["GPT2LMHeadModel"],
        **{key: values[0] for key, values in _SUPPORTED.items()},
        **{key: getattr(config, key) for key in _SHAPE_DEFAULTS},
        "layer_norm_epsilon": config.layer_norm_eps,
        "embd_pdrop": config.dropout,
        "resid_pdrop": config.dropout,
        "attn_pdrop": config.dropout if config.attention_dropout is None else config.attention_dropout,
        "bos_token_id": end_of_text_id,
        "eos_token_id": end_of_text_id,
    }


def exported_weights(weights: Weights) -> dict[str, Tensor]:
    """Their GPT-2 always has biases, so a model without them gets zeros."""
    complete = dict(weights)
    for name, weight in weights.items():
        if name.endswith(".weight") and not name.startswith(("wte.", "wpe.")):
            complete.setdefault(name.removesuffix("weight") + "bias", weight.new_zeros(len(weight)))
    exported = {}
    for name, weight in complete.items():
        theirs, transposed, third = stored_as(name)
        if third == 0:
            weight = torch.cat([complete[name.replace(".q.", f".{part}.")] for part in "qkv"])
        if not third:
            exported[f"transformer.{theirs}"] = (weight.t() if transposed else weight).contiguous()
    return exported
