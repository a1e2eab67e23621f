"""`safetrain.jit`."""

import functools
import inspect
import pkgutil
import types
from collections.abc import Callable, Iterable, Mapping
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Generic,
    ParamSpec,
    Self,
    TypedDict,
    TypeVar,
    Unpack,
    overload,
)

import jax

from safetrain._compile import policies
from safetrain._compile.dispatch import Dispatcher, Dispatching
from safetrain._compile.function_state import FunctionState
from safetrain._compile.report.recompiles import Recompiles
from safetrain._compile.statics import StaticDispatcher
from safetrain._guard.guard import EscapeGuard
from safetrain._guard.wrapping import named_like
from safetrain._jax import originals
from safetrain._types import Function, Kwargs, PyTree

P = ParamSpec("P")
Rest = ParamSpec("Rest")
R_co = TypeVar("R_co", covariant=True)
R = TypeVar("R")

_JAX_PARAMETERS = inspect.signature(originals.jit).parameters
_NOT_GIVEN: Any = object()


class JitOptions(TypedDict, total=False):
    """The options of `jax.jit`."""

    in_shardings: PyTree
    out_shardings: PyTree
    static_argnums: int | Iterable[int] | None
    static_argnames: str | Iterable[str] | None
    donate_argnums: int | Iterable[int] | None
    donate_argnames: str | Iterable[str] | None
    keep_unused: bool
    device: jax.Device | None
    backend: str | None
    inline: Any
    compiler_options: Mapping[str, object] | None


class Jitted(Generic[P, R_co]):
    """What `safetrain.jit` returns. It has the methods of `jax.jit`'s result."""

    # Transformations and `functools.wraps` copy a function's `__dict__` to their wrapper, so that
    # holds the function's own attributes alone. A slot for `__call__` saves a Python frame.
    __slots__ = ("__call__", "__dict__", "__weakref__", "_arguments", "_dispatcher", "_fun")

    __name__: str
    __qualname__: str
    __wrapped__: Callable[P, R_co]

    def __init__(self, fun: Callable[P, R_co], options: Kwargs) -> None:
        self._fun = fun
        self._dispatcher, named = self._set_up(fun, options)
        setattr(self, "__call__", self._bound(fun))  # noqa: B010
        self.__name__, self.__qualname__ = named.__name__, named.__qualname__
        functools.update_wrapper(self, fun)
        attributes = vars(self)

        def arguments() -> tuple[Callable[P, R_co], Kwargs, Kwargs]:
            return fun, options, attributes

        # `pickle` stores a function by name, and the name of `fun` now leads to us. So our state
        # is a function with a name that it can follow, and that `cloudpickle` stores by value.
        arguments.__module__ = self.__module__
        arguments.__qualname__ = f"{self.__qualname__}._arguments"
        self._arguments = arguments

    def _set_up(self, fun: Callable[P, R_co], options: Kwargs) -> tuple[Dispatching, Function]:
        """The dispatcher, and JAX's function, whose names we take."""
        named = upstream_jit(fun, options)  # Refuses bad options now, in JAX's words.
        state = self._function_state(options, named.__qualname__)
        if has_statics(options):
            return StaticDispatcher(state, Dispatcher), named
        return Dispatcher(state), named

    def _bound(self, fun: Callable[P, R_co]) -> Function:
        return self._dispatcher.bind(fun)

    def _function_state(self, options: Kwargs, name: str) -> FunctionState:
        return FunctionState(
            policies.JIT, options, guard=EscapeGuard(), recompiles=Recompiles(name)
        )

    if TYPE_CHECKING:

        def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...

    def trace(self, /, *args: object, **kwargs: object) -> jax.stages.Traced:
        """Trace the function for these arguments, which may be `jax.ShapeDtypeStruct`s."""
        return self._dispatcher.trace(self._fun, args, kwargs)

    def lower(self, /, *args: object, **kwargs: object) -> jax.stages.Lowered:
        """Short for `trace(*args, **kwargs).lower()`."""
        return self.trace(*args, **kwargs).lower()

    def eval_shape(self, /, *args: object, **kwargs: object) -> PyTree:
        """The shapes and dtypes of the result."""
        return self.trace(*args, **kwargs).out_info

    def clear_cache(self) -> None:
        """Forget every trace, and free the programs that no other living function uses."""
        self._dispatcher.clear()

    def _cache_size(self) -> int:
        return len(self._dispatcher.specializations())

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: "Jitted[Concatenate[Any, Rest], R]", instance: object, owner: type | None = None
    ) -> "Jitted[Rest, R]": ...
    def __get__(self, instance: object, owner: type | None = None) -> object:
        return self if instance is None else types.MethodType(self, instance)

    def __repr__(self) -> str:
        return f"<safetrain.jit of {self.__qualname__}>"

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self

    def __reduce__(self) -> str | tuple[object, ...]:
        if self.__module__ != "__main__" and self._is_importable():
            return self.__qualname__
        return object.__new__, (type(self),), self._arguments

    def __setstate__(
        self, arguments: Callable[[], tuple[Callable[P, R_co], Kwargs, Kwargs]]
    ) -> None:
        fun, options, attributes = arguments()
        Jitted.__init__(self, fun, options)
        vars(self).update(attributes)

    def _is_importable(self) -> bool:
        try:
            return pkgutil.resolve_name(f"{self.__module__}:{self.__qualname__}") is self
        except (AttributeError, ImportError, ValueError):
            return False


@overload
def jit(fun: Callable[P, R], /, **options: Unpack[JitOptions]) -> Jitted[P, R]: ...
@overload
def jit(**options: Unpack[JitOptions]) -> Callable[[Callable[P, R]], Jitted[P, R]]: ...
def jit(fun: Function = _NOT_GIVEN, /, **options: object) -> object:
    """`jax.jit`, compiling once per program and rejecting tracer escape.

    A new function is traced, and if it computes what an earlier one did it reuses that program,
    with the arrays that it closes over, and the numbers that have been seen to change, passed as
    arguments. Static arguments are held weakly.

    Args:
        fun: The function to compile. Without it, the result is a decorator.
        **options: Any option of `jax.jit`.

    Returns:
        A function with `jax.jit`'s `lower`, `trace`, `eval_shape` and `clear_cache`. Calling it
        raises `TracerEscapeError` if `fun` stores a traced value instead of returning it.

    Examples:
        >>> import jax.numpy as jnp, safetrain
        >>> for scale in (1.0, 2.0):  # The second function compiles nothing.
        ...     weights = jnp.full(3, scale)
        ...     print(safetrain.jit(lambda x: x @ weights)(jnp.ones(3)))
        3.0
        6.0
    """
    options = given_options(options)
    if fun is _NOT_GIVEN:
        return functools.partial(jit, **options)
    return Jitted(fun, options)


vars(jit)["__signature__"] = inspect.signature(originals.jit)


def upstream_jit(fun: Function, options: Kwargs) -> Function:
    """`jax.jit(fun, **options)`, also for a callable that cannot be weakly referenced.

    jaxlib crashes the interpreter when it is given one of those for the second time.
    """
    if callable(fun) and not type(fun).__weakrefoffset__:
        fun = named_like(fun)(functools.partial(fun))
    return originals.jit(fun, **options)


def given_options(options: Kwargs) -> Kwargs:
    """The options that are not at their defaults, in a form that can be kept."""
    return {name: _tidy(name, value) for name, value in options.items() if _is_given(name, value)}


def has_statics(options: Kwargs) -> bool:
    return any(name.startswith("static_") for name in options)


def _is_given(name: str, value: object) -> bool:
    if name.endswith("_shardings") and value is None:
        return False
    return name not in _JAX_PARAMETERS or value is not _JAX_PARAMETERS[name].default


def _tidy(name: str, value: Any) -> object:
    """An option that can be read again for each signature, and that the caller cannot change."""
    if name.endswith(("_argnums", "_argnames")):
        is_one = isinstance(value, str) or not isinstance(value, Iterable) or _is_scalar(value)
        return value if is_one else tuple(value)
    if name == "in_shardings" and isinstance(value, list):
        return tuple(value)
    return dict(value) if name == "compiler_options" else value


def _is_scalar(array: object) -> bool:
    return getattr(array, "ndim", None) == 0
