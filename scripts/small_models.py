"""Makes a small random model of any `transformers` family, for the census and the tests."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

MOST_PARAMETERS = 4_000_000
# Families have many names for one size.
SIZES = {
    "num_hidden_layers decoder_layers": 2,
    "vocab_size max_position_embeddings": 256,
    "hidden_size d_model embed_dim word_embed_proj_dim": 64,
    "intermediate_size ffn_dim ffn_hidden_size decoder_ffn_dim n_inner dff": 80,
    "num_attention_heads decoder_attention_heads encoder_attention_heads state_size": 4,
    "num_experts num_local_experts n_routed_experts sliding_window": 6,
    "num_key_value_heads num_experts_per_tok": 2,
    "head_dim v_head_dim kv_lora_rank q_lora_rank": 16,
    "moe_intermediate_size shared_expert_intermediate_size": 24,
    "rotary_dim qk_rope_head_dim qk_nope_head_dim attention_chunk_size": 8,
    "n_group topk_group first_k_dense_replace bos_token_id eos_token_id": 1,
    "pad_token_id": 0,
}


def small_config(family, **changes):
    usual = AutoConfig.for_model(family)
    wanted = {name: size for names, size in SIZES.items() for name in names.split()} | {"is_decoder": True}
    if hasattr(usual, "kv_lora_rank"):  # latent attention has a key for each head, and turns only a part of it
        wanted |= {"num_key_value_heads": wanted["num_attention_heads"], "head_dim": wanted["qk_rope_head_dim"]}
    settings = {name: 0.0 for name, rate in usual.to_dict().items() if "drop" in name and isinstance(rate, float)}
    for name, size in wanted.items():
        if hasattr(usual, name) and not isinstance(getattr(type(usual), name, None), property):
            settings[usual.attribute_map.get(name, name)] = size
    return AutoConfig.for_model(family, **settings | changes)


def save_small_model(family, folder, **changes):
    """Every weight is disturbed, as a bias of zeros would hide a misplaced one."""
    config = small_config(family, **changes)
    with torch.device("meta"):
        if (count := AutoModelForCausalLM.from_config(config).num_parameters()) > MOST_PARAMETERS:
            raise ValueError(f"it still has {count:,} parameters")
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for weight in model.parameters():
        weight.detach().add_(torch.randn_like(weight), alpha=0.05)
    model.save_pretrained(folder)
    return model
