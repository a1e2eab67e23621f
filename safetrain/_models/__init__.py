"""What knows the kinds of model: Linen, NNX and Equinox modules, and plain pytrees."""
