"""The models of Hugging Face's `transformers`, which are built from a config. `model.args` holds its settings."""
