# Defaults for single keys are in schema.py.
defaults:
  - schema
  - _self_
  - rules: default
  - model: gpt2_tiny
  - parallel: single
  - passes: default
  - cluster: local
  - experiment: null
  - primary_values
