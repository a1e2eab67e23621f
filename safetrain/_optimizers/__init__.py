"""Optimizers that compile once and compare by value."""
