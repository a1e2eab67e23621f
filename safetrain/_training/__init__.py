"""`fit` and its parts."""
