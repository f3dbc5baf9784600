# @package _global_
# Tunes a chat model with LoRA. Pass data.path=CHATS, and model.pretrained for a model other than this small one.
model:
  pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 16}
data: {val_fraction: 0.05}
train: {steps: 60, global_batch_size: 8, eval_every: 20}
optim: {lr: 5e-4, weight_decay: 0.0, schedule: cosine, warmup_steps: 5}
checkpoint: {keep_best: true}
