"""Runs a plan's own programs."""
