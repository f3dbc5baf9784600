"""The built-in GPT-2."""
