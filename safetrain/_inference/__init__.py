"""Prediction, and measuring its speed."""
