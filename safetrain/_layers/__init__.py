"""`Sequential`, and the `Repeat` of Linen and of NNX with the loop that they share."""
