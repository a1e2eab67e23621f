"""Turn the scalar literals that change between traces into arguments of one program."""
