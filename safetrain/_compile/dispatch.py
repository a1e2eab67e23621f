"""Send repeated calls of one function straight to their programs, without tracing again."""

import functools
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import find_top_trace

from safetrain._compat import EVAL_TRACE
from safetrain._compile import programs
from safetrain._compile.guard import EscapeGuard
from safetrain._compile.intercept import untransformed
from safetrain._compile.programs import Miss
from safetrain._compile.staging import Staged, settings

SIGNATURES = 256
"""How many argument signatures one function remembers. A forgotten one is traced again."""

Call = Callable[..., Any]


class _Bound(NamedTuple):
    """A function of the caller's arguments that runs `program`, which this keeps alive."""

    call: Call
    program: programs.Program
    captured: tuple[Any, ...]


def miss(*args: Any, **kwargs: Any) -> Any:
    raise Miss


def _put(table: OrderedDict[Any, Any], key: Hashable, value: Any) -> None:
    table[key] = value
    while len(table) > SIGNATURES:
        table.popitem(last=False)


class Slot:
    """The programs of one function with one set of static arguments.

    Try `call(*args, **kwargs)`, and on `Miss` fall back to `resolve`.

    Args:
        options: For `jax.jit`, with donation given both by number and by name.
        owns: Keep the programs for as long as the slot lives, even if the cache evicts them.
        guard: Checks each trace for tracers that escape.
        shares: Use the cache. Otherwise the programs are this slot's alone, and go with it.
    """

    def __init__(
        self,
        options: dict[str, Any] | None = None,
        owns: bool = False,
        guard: EscapeGuard | None = None,
        shares: bool = True,
    ) -> None:
        self._shares = shares
        self._options, self._owns, self._guard = options or {}, owns, guard
        self.watchers: list[Any] = []
        self.clear()

    def clear(self) -> None:
        self.call: Call = miss
        self._exact: OrderedDict[Hashable, tuple[object, Call]] = OrderedDict()
        self._likely: OrderedDict[Hashable, Call] = OrderedDict()

    def resolve(self, fn: Call, /, *args: Any, **kwargs: Any) -> Any:
        """Call `fn` through its program, tracing it if this signature is new."""
        if jax.config.jax_disable_jit:
            return fn(*args, **kwargs)
        leaves, tree = jax.tree.flatten((args, kwargs))
        try:
            signature = tree, tuple(map(jax.typeof, leaves)), settings(), untransformed()
        except TypeError:
            signature = None  # Not an array. Tracing raises JAX's error, which names the argument.
        known = self._exact.get(signature)
        if known is not None:
            try:
                self._remember(signature, *known, args, kwargs)
                return programs.vouching(*known, *args, **kwargs)
            except Miss:
                pass  # The cache evicted the program.

        # The guard looks after the jaxpr has gone, when it is cheapest to see that nothing is left.
        def trace(fn: Call) -> _Bound:
            return self._bind(Staged(fn, *args, **kwargs), tree, args, kwargs)

        bound = trace(fn) if self._guard is None else self._guard.run(fn, trace)
        known = bound.program.token, bound.call
        if not any(isinstance(array, jax.core.Tracer) for array in bound.captured):
            self._remember(signature, *known, args, kwargs)
        return programs.vouching(*known, *args, **kwargs)

    def _remember(self, signature: Any, token: object, call: Call, args: Any, kwargs: Any) -> None:
        _put(self._exact, signature, (token, call))
        _put(self._likely, _outline(args, kwargs), call)
        self.call = call if len(self._exact) == 1 else functools.partial(_route, self._likely)

    def _bind(self, staged: Staged, tree: Any, args: Any, kwargs: Any) -> _Bound:
        options = dict(self._options)
        numbers = options.pop("donate_argnums", ())
        names = options.pop("donate_argnames", ())
        donated = [
            is_donated
            for part, is_donated in (
                *((arg, i in numbers) for i, arg in enumerate(args)),
                *((kwargs[name], name in names) for name in sorted(kwargs)),
            )
            for _ in jax.tree.leaves(part)
        ]
        # Custom pytree nodes carry user objects, which the cache must neither keep nor compare.
        flat_in = not _is_builtin(tree) and "in_shardings" not in options
        flat_out = not _is_builtin(staged.out_tree) and "out_shardings" not in options
        if flat_in:
            options["donate_argnums"] = tuple(i + 1 for i, flag in enumerate(donated) if flag)
        else:
            options["donate_argnums"] = tuple(i + 1 for i in numbers if i < len(args))
            options["donate_argnames"] = tuple(name for name in names if name in kwargs)
        if "in_shardings" in options:
            options["in_shardings"] = (None, *options["in_shardings"](len(args)))
        out_tree = None if flat_out else staged.out_tree

        program = None
        if self._shares:
            program = staged.shared_program(None if flat_in else tree, out_tree, options)
        lost_rules = program is not None and staged.fingerprint.has_rules
        if program is None:
            program = programs.Program(staged.jaxpr, out_tree, options, staged.name)
        captured = _as_arguments(staged.captured, jax.tree.leaves((args, kwargs)), donated)
        call: Call
        if self._owns:
            call = functools.partial(program.call, captured)
            vars(call)["program"] = program
        else:
            programs.keep(program)
            call = functools.partial(_borrowed, weakref.ref(program), captured)
        if lost_rules:
            call = _only_untransformed(call)
        if flat_in:
            call = functools.partial(_flatten_arguments, call, tree)
        if flat_out:
            call = functools.partial(_unflatten_result, call, staged.out_tree)
        return _Bound(call, program, captured)


class Table:
    """Slots by key. A slot goes when one of the objects that its key stands for dies."""

    def __init__(self, make: Callable[[], Slot] = Slot) -> None:
        self._make = make
        self._slots: OrderedDict[Hashable, Slot] = OrderedDict()
        self.get = self._slots.get
        programs.register_user(self)

    def add(self, key: Hashable, owners: Iterable[Any] = ()) -> Slot:
        slot, table = self._make(), weakref.ref(self)

        def drop(_: Any) -> None:
            if (alive := table()) is not None:
                alive._slots.pop(key, None)

        slot.watchers = [weakref.ref(owner, drop) for owner in owners]
        _put(self._slots, key, slot)
        return slot

    def clear(self) -> None:
        self._slots.clear()


def _outline(args: Any, kwargs: Any) -> Hashable:
    """A cheap guess at the signature. A wrong guess only costs a `Miss`."""
    leaves, tree = jax.tree.flatten((args, kwargs))
    shapes: list[Any] = [(getattr(x, "shape", None), getattr(x, "dtype", type(x))) for x in leaves]
    return tree, untransformed(), *shapes


def _route(likely: dict[Hashable, Call], /, *args: Any, **kwargs: Any) -> Any:
    return likely.get(_outline(args, kwargs), miss)(*args, **kwargs)


def _borrowed(ref: Any, captured: Any, /, *args: Any, **kwargs: Any) -> Any:
    program = ref()
    if program is None:
        raise Miss
    programs.keep(program)
    return program.call(captured, *args, **kwargs)


def _only_untransformed(call: Call) -> Call:
    def checked(*args: Any, **kwargs: Any) -> Any:
        if find_top_trace(()) is not EVAL_TRACE and not untransformed():
            raise Miss
        return call(*args, **kwargs) if kwargs else call(*args)

    return checked


def _flatten_arguments(call: Call, expected: Any, /, *args: Any, **kwargs: Any) -> Any:
    leaves, tree = jax.tree_util.tree_flatten((args, kwargs))
    if tree != expected:
        raise Miss
    return call(*leaves)


def _unflatten_result(call: Call, tree: Any, /, *args: Any, **kwargs: Any) -> Any:
    return tree.unflatten(call(*args, **kwargs))


def _is_builtin(tree: Any) -> bool:
    """Whether `tree` is made of tuples, lists, None and dicts with string keys alone."""
    node = tree.node_data()
    if node is None:
        return True
    kind, data = node
    if kind is dict:
        plain = all(type(key) is str for key in data)
    else:
        plain = data is None and (kind in (list, type(None)) or issubclass(kind, tuple))
    return plain and all(map(_is_builtin, tree.children()))


def _as_arguments(captured: list[Any], leaves: list[Any], donated: list[bool]) -> tuple[Any, ...]:
    """Make captured arrays behave as constants do: fixed in value, and tied to no device."""
    if not captured:
        return ()
    doomed = {id(leaf) for leaf, flag in zip(leaves, donated, strict=True) if flag}
    devices = next(filter(None, map(_committed_devices, leaves)), None)

    def convert(array: Any) -> Any:
        if isinstance(array, jax.core.Tracer | jax.Ref):
            return array
        if not isinstance(array, jax.Array):
            return jax.device_put(np.array(array) if np.ndim(array) else array)
        if devices and _committed_devices(array) not in (None, devices):
            return jax.device_put(jax.device_get(array))
        return array.copy() if id(array) in doomed else array

    with jax.core.eval_context():
        return tuple(map(convert, captured))


def _committed_devices(array: Any) -> Any:
    concrete = isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer)
    return array.sharding.device_set if concrete and array.committed else None
