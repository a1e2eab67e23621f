"""Layers for Flax NNX."""
