"""Cuts a graph into pieces, and a model into pipeline chunks."""
