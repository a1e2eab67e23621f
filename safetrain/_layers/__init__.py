"""Linen layers, and the loop that both `Repeat`s share."""
