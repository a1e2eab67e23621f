"""Static arguments, compared as JAX compares them but without being kept alive."""

import contextlib
import inspect
import types
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import jax

from safetrain._compile.cache import CACHE
from safetrain._compile.dispatch import Dispatcher, Dispatching
from safetrain._compile.function_state import FunctionState
from safetrain._compile.keys import Identity, Key, compared_fields, is_plain
from safetrain._compile.specialization import Specialization
from safetrain._compile.table import Table
from safetrain._guard.holders import NamedValues
from safetrain._guard.wrapping import named_like
from safetrain._jax import originals
from safetrain._jax.settings import jit_is_disabled
from safetrain._types import Args, Function, Kwargs, PyTree
from safetrain.errors import InvalidArgumentError

_ATOMS = frozenset({type(None), bool, int, float, str, bytes})

Parameter = int | str
"""The position of an argument, or its keyword."""


class StaticDispatcher:
    """A `Dispatcher` for each set of static arguments, with the same methods.

    None takes the place of each static argument, so the others keep their numbers and JAX never
    sees the user's objects.

    Args:
        new_dispatcher: Takes the arguments that `Dispatcher` takes.
    """

    def __init__(
        self,
        state: FunctionState,
        new_dispatcher: Callable[[FunctionState, bool], Dispatching] = Dispatcher,
    ) -> None:
        self._state, self._new_dispatcher = state, new_dispatcher
        self._table = CACHE.also_clear(Table[Dispatching](state.policy.max_signatures))
        self._static_parameters: dict[Hashable, list[Parameter]] = {}  # By the form of a call.

    def clear(self) -> None:
        self._table.clear()
        self._state.clear()

    def specializations(self) -> list[Specialization]:
        return [each for one in self._table.values() for each in one.specializations()]

    def bind(self, fn: Function) -> Function:
        def call(*args: object, **kwargs: object) -> PyTree:
            if jit_is_disabled():
                return fn(*args, **kwargs)
            dispatcher, closed, dynamic = self._split(fn, args, kwargs)
            return dispatcher.bind(closed)(*dynamic, **kwargs)

        return call

    def trace(self, fn: Function, args: Args, kwargs: Kwargs) -> jax.stages.Traced:
        dispatcher, closed, dynamic = self._split(fn, args, kwargs)
        return dispatcher.trace(closed, tuple(dynamic), kwargs)

    def _split(
        self, fn: Function, args: Args, kwargs: Kwargs
    ) -> tuple[Dispatching, Function, list[object]]:
        """The dispatcher, `fn` with its static arguments, and `args` with None in their places.

        The static arguments in `kwargs` become None too.
        """
        form = len(args), *kwargs
        parameters = self._static_parameters.get(form)
        if parameters is None:
            parameters = self._static_parameters[form] = self._ask_jax(fn, args, kwargs)
        dynamic, statics = list(args), {}
        for parameter in parameters:
            holder: Any = kwargs if type(parameter) is str else dynamic
            statics[parameter], holder[parameter] = holder[parameter], None
        owners: list[object] = []
        key: tuple[object, ...] = form
        try:
            for value in statics.values():
                if type(value) in _ATOMS:
                    key += type(value), value
                else:
                    key += (_key(value, owners, self._state.policy.retraces_like_jax),)
        except TypeError as error:
            raise InvalidArgumentError(
                f"Non-hashable static arguments are not supported: {_names(fn, statics)} must be "
                f"hashable ({error}). Pass a tuple or a frozen dataclass, or make it dynamic."
            ) from None
        try:
            dispatcher = self._table.get(key)
        except Exception as error:
            raise InvalidArgumentError(
                f"static arguments should be comparable using __eq__, but comparing "
                f"{_names(fn, statics)} raised {error!r}. Make its __eq__ return a bool."
            ) from error
        if dispatcher is None:
            dispatcher = self._new_dispatcher(self._state, bool(owners))
            self._table.put(key, dispatcher, owners)
        return dispatcher, _WithStatics(fn, statics), dynamic

    def _ask_jax(self, fn: Function, args: Args, kwargs: Kwargs) -> list[Parameter]:
        """Which arguments are static. JAX's versions differ over names and negative numbers."""
        parameters: list[Parameter] = []

        @named_like(fn)
        def probe(*args: object, **kwargs: object) -> None:
            given: list[tuple[Parameter, object]] = [*enumerate(args), *sorted(kwargs.items())]
            parameters.extend(
                parameter for parameter, x in given if not isinstance(x, jax.core.Tracer)
            )

        options = {k: v for k, v in self._state.options.items() if k.startswith("static_")}
        with jax.explain_cache_misses(False):  # This is no trace of the user's function.
            originals.jit(probe, **options).trace(*[0] * len(args), **dict.fromkeys(kwargs, 0))
        return parameters


class _WithStatics:
    """A function that puts its static arguments back. One is made for each call, so it is small."""

    __slots__ = ("__wrapped__", "_statics")

    def __init__(self, fn: Function, statics: dict[Parameter, object]) -> None:
        self.__wrapped__, self._statics = fn, statics

    def __call__(self, /, *args: object, **kwargs: object) -> PyTree:
        statics = self._statics
        args = tuple(statics.get(i, arg) for i, arg in enumerate(args))
        return self.__wrapped__(*args, **{k: statics.get(k, arg) for k, arg in kwargs.items()})

    @property
    def static_arguments(self) -> NamedValues:
        """For the guard and the report, which look for this attribute on a traced function."""
        return NamedValues(_by_name(self.__wrapped__, self._statics))


def _by_name(fn: Function, statics: dict[Parameter, object]) -> dict[str, object]:
    names: dict[Parameter, str] = {}
    with contextlib.suppress(TypeError, ValueError):  # A builtin without a signature.
        names.update(enumerate(inspect.signature(fn).parameters))
    return {names.get(key, str(key)): value for key, value in statics.items()}


def _names(fn: Function, statics: dict[Parameter, object]) -> str:
    return " and ".join(f"`{name}`" for name in _by_name(fn, statics))


def _key(value: object, owners: list[object], keeps_equals: bool) -> Hashable:
    """The key of `value`. Appends to `owners` each object whose death ends the key's use.

    Args:
        keeps_equals: Keep any object with an `==` of its own, so that an equal one finds its trace.
    """
    kind: type = type(value)
    if kind in _ATOMS:
        return kind, value
    # The hash is taken on every call, as JAX takes it: a mutable object may have changed it.
    digest = hash(value)
    if kind.__eq__ is not object.__eq__:
        try:
            parts = _parts_key(value, owners, keeps_equals)
        except (TypeError, RecursionError):  # Its own hash leaves out a part that has none.
            parts = None
        if parts is not None:
            return kind, digest, parts
        is_a_value = kind.__module__.partition(".")[0] in ("builtins", "numpy", "jax", "jaxlib")
        if is_a_value or _holds_only_plain_data(value):
            return kind, digest, value
        if keeps_equals:
            return kind, Key(value)  # Hashed once: the entry may go while Python exits.
    if not kind.__weakrefoffset__:
        return kind, digest, value
    owners.append(value)
    return kind, digest, weakref.ref(value)


def _parts_key(value: Any, owners: list[object], keeps_equals: bool) -> Hashable | None:
    """Take a container apart, so that an equal one built for each call still hits."""
    kind = type(value)
    if kind.__eq__ is tuple.__eq__:
        return tuple([_key(item, owners, keeps_equals) for item in value])
    if isinstance(value, types.MethodType) and type(value.__self__).__weakrefoffset__:
        owners.append(value.__self__)
        return Identity(value.__self__), _key(value.__func__, owners, keeps_equals)
    if (fields := compared_fields(value)) is not None:
        return tuple([_key(field, owners, keeps_equals) for field in fields])
    if kind.__name__ == "FrozenDict":
        return frozenset((name, _key(item, owners, keeps_equals)) for name, item in value.items())
    return None


def _holds_only_plain_data(value: object) -> bool:
    """Such an object costs nothing to keep, and then an equal one finds its trace."""
    has_slots = bool(getattr(value, "__slots__", ()))
    return not has_slots and _is_plain_tuple(tuple(getattr(value, "__dict__", {}).values()))


def _is_plain_tuple(value: object) -> bool:
    return type(value) is tuple and all(is_plain(x) or _is_plain_tuple(x) for x in value)
