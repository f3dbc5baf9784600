"""Reads a ds_config.json."""
