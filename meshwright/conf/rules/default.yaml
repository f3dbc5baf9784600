# rules=gpt2 for the built-in GPT-2. Any other model gets rules=auto, unless rules.mp is changed.
defaults:
  - gpt2
  - gpt2@_default
