"""The core: which calls are the same program, who keeps that program, and `jit`.

A `Call` is traced to a `TracedCall`, whose `Fingerprint` finds a `Program` in the cache.
docs/architecture.md follows one call along that path.
"""
