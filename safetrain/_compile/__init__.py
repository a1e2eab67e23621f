"""Compile once per program: the cache, the escape guard and `jit`."""
