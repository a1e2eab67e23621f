"""`safetrain.jit`."""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any

import jax

from safetrain._compile import programs
from safetrain._compile.dispatch import Slot, Table
from safetrain._compile.guard import EscapeGuard
from safetrain._compile.holders import Arguments
from safetrain._compile.programs import Miss
from safetrain._compile.statics import static_key
from safetrain.errors import InvalidArgumentError

_NOT_GIVEN: Any = object()


def jit(fun: Callable[..., Any] = _NOT_GIVEN, /, **options: Any) -> Any:
    """`jax.jit`, compiling once per program and rejecting tracer escape.

    A new function that computes what an earlier one did reuses its program, with the arrays that
    it closes over passed as arguments. Static arguments are held weakly.

    Args:
        fun: The function to compile. Without it, the result is a decorator.
        **options: Any option of `jax.jit`.

    Returns:
        A function with `jax.jit`'s `lower`, `trace`, `eval_shape` and `clear_cache`. Calling it
        raises `TracerEscapeError` if `fun` stores a traced value instead of returning it.
    """
    if fun is _NOT_GIVEN:
        return functools.partial(jit, **options)
    jax.jit(fun, **options)  # Refuses bad options now, in JAX's words.
    numbers, names = _both_ways(fun, options, "static")
    guard = EscapeGuard()
    new_slot = functools.partial(Slot, _program_options(fun, options, numbers), True, guard)

    programs_of: Any
    if numbers or names:
        programs_of = Table(new_slot)
        jitted = _with_statics(fun, programs_of, numbers, names)
    else:
        programs_of = new_slot()
        programs.register_user(programs_of)
        jitted = _without_statics(fun, programs_of)

    def trace(*args: Any, **kwargs: Any) -> Any:
        return guard.run(fun, lambda watched: jax.jit(watched, **options).trace(*args, **kwargs))

    functools.update_wrapper(jitted, fun, updated=())
    vars(jitted).update(
        trace=trace,
        lower=lambda *args, **kwargs: trace(*args, **kwargs).lower(),
        eval_shape=lambda *args, **kwargs: trace(*args, **kwargs).out_info,
        clear_cache=programs_of.clear,
    )
    return jitted


vars(jit)["__signature__"] = inspect.signature(jax.jit)


def _without_statics(fun: Callable[..., Any], slot: Slot) -> Callable[..., Any]:
    def jitted(*args: Any, **kwargs: Any) -> Any:
        try:
            return slot.call(*args, **kwargs) if kwargs else slot.call(*args)
        except Miss:
            pass
        return slot.resolve(fun, *args, **kwargs)

    return jitted


def _with_statics(
    fun: Callable[..., Any], table: Table, numbers: tuple[int, ...], names: tuple[str, ...]
) -> Callable[..., Any]:
    def jitted(*args: Any, **kwargs: Any) -> Any:
        # None takes each static argument's place, so the others keep their numbers.
        dynamic = list(args)
        statics: dict[Any, Any] = {}
        for i in numbers:
            if -len(args) <= i < len(args):
                statics[i], dynamic[i] = args[i], None
        for name in names:
            if name in kwargs:
                statics[name] = kwargs.pop(name)
        owners: list[Any] = []
        try:
            key = tuple([(where, static_key(value, owners)) for where, value in statics.items()])
        except TypeError as error:
            raise InvalidArgumentError(
                f"Non-hashable static arguments are not supported: one of {list(statics)} cannot "
                f"be hashed ({error}). Pass a tuple or a frozen dataclass, or make it dynamic."
            ) from None
        slot = table.get(key) or table.add(key, owners)
        try:
            return slot.call(*dynamic, **kwargs)
        except Miss:
            pass
        return slot.resolve(_close_over(fun, statics), *dynamic, **kwargs)

    return jitted


def _close_over(fun: Callable[..., Any], statics: dict[Any, Any]) -> Callable[..., Any]:
    @functools.wraps(fun, updated=())
    def closed(*args: Any, **kwargs: Any) -> Any:
        merged = list(args)
        for where, value in statics.items():
            (kwargs if isinstance(where, str) else merged)[where] = value  # type: ignore[index]
        return fun(*merged, **kwargs)

    known = dict(enumerate(_parameters(fun)))
    named = {known[at].name if at in known else str(at): value for at, value in statics.items()}
    vars(closed)["static_arguments"] = Arguments(named)
    return closed


def _parameters(fun: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(fun).parameters.values())
    except (TypeError, ValueError):
        return []


def _both_ways(
    fun: Callable[..., Any], options: dict[str, Any], kind: str
) -> tuple[tuple[int, ...], tuple[str, ...]]:
    """The static or donated arguments by number and by name. JAX infers one from the other."""
    given_numbers, given_names = options.get(f"{kind}_argnums"), options.get(f"{kind}_argnames")
    numbers, names = _as_tuple(given_numbers), _as_tuple(given_names)
    either = [
        (i, p.name) for i, p in enumerate(_parameters(fun)) if p.kind is p.POSITIONAL_OR_KEYWORD
    ]
    if given_numbers is None:
        numbers = tuple(i for i, name in either if name in names)
    elif given_names is None:
        names = tuple(name for i, name in either if i in numbers)
    return numbers, names


def _as_tuple(value: Any) -> tuple[Any, ...]:
    if value is None:
        return ()
    return tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)


def _program_options(
    fun: Callable[..., Any], options: dict[str, Any], static: tuple[int, ...]
) -> dict[str, Any]:
    result = {name: value for name, value in options.items() if not name.startswith("static_")}
    result["donate_argnums"], result["donate_argnames"] = _both_ways(fun, options, "donate")
    if "in_shardings" in options:
        result["in_shardings"] = functools.partial(_per_argument, options["in_shardings"], static)
    return result


def _per_argument(shardings: Any, static: tuple[int, ...], count: int) -> list[Any]:
    """`in_shardings` with one entry for each of `count` arguments, the static ones included."""
    if not isinstance(shardings, tuple | list) or isinstance(shardings, jax.P):
        return [shardings] * count
    result = list(shardings)
    for i in sorted(i % count for i in static if -count <= i < count):
        result.insert(i, None)
    return result
