"""Static arguments, compared as JAX compares them but without being kept alive."""

import contextlib
import inspect
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

import jax

from safetrain._compile.cache import CACHE
from safetrain._compile.call import Miss
from safetrain._compile.dispatch import Dispatcher, Dispatching
from safetrain._compile.function_state import FunctionState
from safetrain._compile.programs import USED_LATELY
from safetrain._compile.specialization import Specialization
from safetrain._compile.static_keys import StoredKey
from safetrain._compile.table import Table
from safetrain._guard.holders import NamedValues
from safetrain._guard.wrapping import named_like
from safetrain._jax import originals
from safetrain._jax.settings import jit_is_disabled
from safetrain._tracebacks import filtered
from safetrain._types import Args, Function, Kwargs, PyTree
from safetrain.errors import InvalidArgumentError

Parameter = int | str
"""The position of an argument, or its keyword."""
Inner = TypeVar("Inner", bound=Dispatching)


class StaticDispatcher(Generic[Inner]):
    """A `Dispatcher` for each set of static arguments, with the same methods.

    None takes the place of each static argument, so the others keep their numbers and JAX never
    sees the user's objects.

    Args:
        new_dispatcher: `Dispatcher`, or what takes the same arguments. Only the first has the fast
            path that `bind` uses, so any other needs a `bind` of its own around `call`.
    """

    def __init__(
        self, state: FunctionState, new_dispatcher: Callable[[FunctionState, bool], Inner]
    ) -> None:
        self._state, self._new_dispatcher = state, new_dispatcher
        self._table = CACHE.also_clear(Table[Inner](state.policy.max_signatures))
        # By the form of a call, the positions and the keywords of its static arguments.
        self._static_parameters: dict[Hashable, tuple[list[int], list[str]]] = {}

    def clear(self) -> None:
        self._table.clear()
        self._state.clear()

    def specializations(self) -> list[Specialization]:
        return [each for one in self._table.values() for each in one.specializations()]

    def bind(self: "StaticDispatcher[Dispatcher]", fn: Function) -> Function:
        recompiles, hides_frames = self._state.recompiles, self._state.policy.hides_frames
        static_parameters, look_up = self._static_parameters, self._table.get

        # `_split` and `Dispatcher.bind` for a repeated call, in one Python frame.
        def call(*args: object, **kwargs: object) -> PyTree:
            try:
                dispatcher = None
                try:
                    form = (len(args), *kwargs) if kwargs else len(args)
                    positions, keywords = static_parameters[form]
                    key: tuple[object, ...] = (form,)
                    dynamic, named = [*args], kwargs
                    for position in positions:
                        value, dynamic[position] = args[position], None
                        key += type(value), value
                    for keyword in keywords:
                        value, named = kwargs[keyword], {**named, keyword: None}
                        key += type(value), value
                    if (dispatcher := look_up(key)) is not None:
                        runnable = dispatcher.known.first.runnable
                        run = runnable.call
                        result = run(*dynamic, **named) if named else run(*dynamic)
                        runnable.executable.rank = USED_LATELY
                        recompiles.repeated_calls += 1
                        return result
                except Miss:
                    pass
                except Exception as error:
                    if dispatcher is not None:
                        closed = _WithStatics(fn, self._statics(fn, args, kwargs))
                        if not dispatcher.slow_path_helps(error, closed, tuple(dynamic), named):
                            raise
                return self.call(fn, args, kwargs)
            except Exception as error:
                if hides_frames:
                    error.__traceback__ = filtered(error.__traceback__)
                raise

        return call

    def call(self, fn: Function, args: Args, kwargs: Kwargs) -> PyTree:
        """Call `fn` through the dispatcher of its static arguments, of whatever kind that is."""
        if jit_is_disabled():
            return fn(*args, **kwargs)
        dispatcher, closed, args, kwargs = self._split(fn, args, kwargs)
        return dispatcher.bind(closed)(*args, **kwargs)

    def trace(self, fn: Function, args: Args, kwargs: Kwargs) -> jax.stages.Traced:
        dispatcher, closed, args, kwargs = self._split(fn, args, kwargs)
        return dispatcher.trace(closed, args, kwargs)

    def _statics(self, fn: Function, args: Args, kwargs: Kwargs) -> dict[Parameter, object]:
        form = _form(args, kwargs)
        if form not in self._static_parameters:
            self._static_parameters[form] = self._ask_jax(fn, args, kwargs)
        positions, keywords = self._static_parameters[form]
        return {**{i: args[i] for i in positions}, **{name: kwargs[name] for name in keywords}}

    def _split(
        self, fn: Function, args: Args, kwargs: Kwargs
    ) -> tuple[Dispatching, Function, Args, Kwargs]:
        """The dispatcher, `fn` with its static arguments, and the arguments with None for those."""
        statics = self._statics(fn, args, kwargs)
        key = _form(args, kwargs), *(x for value in statics.values() for x in (type(value), value))
        try:
            hash(key)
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
            owners: list[object] = []
            stored = StoredKey(key, owners, self._state.policy.retraces_like_jax)
            dispatcher = self._new_dispatcher(self._state, bool(owners))
            self._table.put(stored, dispatcher, owners)
        args = tuple(None if i in statics else arg for i, arg in enumerate(args))
        kwargs = {name: None if name in statics else arg for name, arg in kwargs.items()}
        return dispatcher, _WithStatics(fn, statics), args, kwargs

    def _ask_jax(self, fn: Function, args: Args, kwargs: Kwargs) -> tuple[list[int], list[str]]:
        """Which arguments are static. JAX's versions differ over names and negative numbers."""
        positions: list[int] = []
        keywords: list[str] = []

        @named_like(fn)
        def probe(*args: object, **kwargs: object) -> None:
            positions.extend(i for i, x in enumerate(args) if not isinstance(x, jax.core.Tracer))
            keywords.extend(k for k in sorted(kwargs) if not isinstance(kwargs[k], jax.core.Tracer))

        options = {k: v for k, v in self._state.options.items() if k.startswith("static_")}
        with jax.explain_cache_misses(False):  # This is no trace of the user's function.
            originals.jit(probe, **options).trace(*[0] * len(args), **dict.fromkeys(kwargs, 0))
        return positions, keywords


def _form(args: Args, kwargs: Kwargs) -> Hashable:
    return (len(args), *kwargs) if kwargs else len(args)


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
