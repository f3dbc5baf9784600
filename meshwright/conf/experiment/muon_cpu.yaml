# @package _global_
# A Llama of nanogpt_cpu's size on the same tokens, with Muon and warm-up, stable, decay. Pass data.path=FILE.
defaults:
  - override /model: llama_tiny

model:
  args: {intermediate_size: 336, num_key_value_heads: 4, max_position_embeddings: 64, tie_word_embeddings: true}
data: {tokenizer: chars, seq_len: 64, val_fraction: 0.1}
train: {steps: 2000, global_batch_size: 12, eval_every: 500}
optim: {name: muon, lr: 2e-3, betas: [0.9, 0.99], schedule: wsd, warmup_fraction: 0.05, decay_steps: 800}
