"""`safetrain.throughput`."""

import dataclasses
import math
import statistics
import time

import jax

from safetrain._support import check_count, is_array
from safetrain._types import Function
from safetrain.errors import InvalidArgumentError, TracerEscapeError


@dataclasses.dataclass(frozen=True)
class Throughput:
    """How fast a function is.

    Attributes:
        calls_per_second: The median of `samples`.
        spread: Their interquartile range, as a fraction of that median.
        compile_seconds: How much longer the first call took than a warm one. Near zero if the
            function was already compiled.
        samples: Calls a second in each timed repeat.

    Examples:
        >>> import safetrain
        >>> print(safetrain.Throughput(2000.0, 0.01, 0.5, samples=(1990.0, 2010.0)))
        2,000.0 calls/s (spread 1.0%), compiled in 0.50 s
    """

    calls_per_second: float
    spread: float
    compile_seconds: float
    samples: tuple[float, ...] = dataclasses.field(repr=False)

    @property
    def seconds_per_call(self) -> float:
        return 1 / self.calls_per_second

    def __str__(self) -> str:
        return (
            f"{self.calls_per_second:,.1f} calls/s (spread {self.spread:.1%}), "
            f"compiled in {self.compile_seconds:.2f} s"
        )


def no_array_error(name: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"{name} returns no array. JAX compiles only what a function returns, so this one would "
        "do no work at all. Return its result."
    )


def throughput(
    fn: Function, /, *args: object, seconds: float = 1.0, repeats: int = 7, **kwargs: object
) -> Throughput:
    """Time `fn(*args, **kwargs)` after warming it up, waiting for the result of every call.

    Args:
        fn: Called as it is, so jit it first. It must return an array and not donate `args`.
        seconds: About how long to measure for. Each repeat makes at least one call.
        repeats: The number of timed samples, 2 or more.

    Examples:
        >>> import jax.numpy as jnp, safetrain
        >>> result = safetrain.throughput(safetrain.jit(jnp.sin), jnp.ones(3), seconds=0.05)
        >>> len(result.samples)
        7
    """
    check_count("repeats", repeats, least=2)
    if not 0 < seconds < math.inf:
        raise InvalidArgumentError(f"seconds must be a positive number, but is {seconds!r}.")

    def timed(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            jax.block_until_ready(fn(*args, **kwargs))
        return (time.perf_counter() - start) / calls

    jax.block_until_ready((args, kwargs))
    start = time.perf_counter()
    _check_result(jax.block_until_ready(fn(*args, **kwargs)))
    first = time.perf_counter() - start
    share = seconds / repeats
    calls = math.ceil(share / timed(math.ceil(share / 4 / timed(1))))
    samples = tuple(1 / timed(calls) for _ in range(repeats))
    low, median, high = statistics.quantiles(samples, n=4, method="inclusive")
    return Throughput(median, (high - low) / median, max(first - 1 / median, 0.0), samples)


def _check_result(result: object) -> None:
    leaves = jax.tree.leaves(result)
    if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
        raise TracerEscapeError(
            "fn returned a tracer, which has no value, so nothing was computed. Compile the "
            "function with safetrain.jit to see where the tracer escaped."
        )
    if not any(map(is_array, leaves)):
        raise no_array_error("fn")
