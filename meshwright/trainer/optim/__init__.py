"""Optimizers, the rate schedule and clipping."""
