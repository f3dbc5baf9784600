"""The pass framework and the built-in passes. Importing a pass registers it."""

from meshwright.strategies.passes import (  # noqa: F401
    amp,
    causal_attention,
    cuda_graph,
    exact,
    fuse_all_reduce,
    fuse_elementwise_add_act,
    fuse_gated_mlp,
    fuse_linear_cross_entropy,
    fuse_qkv,
    fuse_rms_norm,
    fuse_rotary,
    inductor,
    native_cross_entropy,
    native_products,
    overlap_communication,
    recompute,
    sequence_parallel,
    sharding,
    update_tied_once,
    wide_linear,
)
