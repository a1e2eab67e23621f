"""Models and data that the cases share."""
