"""JAX's `Traced`, `Lowered` and `Compiled`, with a say in what gets compiled.

Each subclass leaves its slots unset and reads them from JAX's own object, so whatever it does not
override behaves as JAX's, including what JAX's other functions do with it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import stages
from jax.experimental.layout import Format

from safetrain._types import Kwargs, PyTree

Compile = Callable[[stages.Lowered], stages.Compiled]


class _Delegating:
    """Stands for `own`, a stage of JAX's, but leaves a compile without options to `compile`."""

    def __init__(self, own: Any, compile: Compile) -> None:
        self._own, self._compile = own, compile

    def __getattr__(self, name: str) -> object:
        return getattr(object.__getattribute__(self, "_own"), name)


class Traced(_Delegating, stages.Traced):
    def lower(self, **options: Any) -> stages.Lowered:
        lowered = self._own.lower(**options)
        return lowered if _any_given(options) else _Lowered(lowered, self._compile)


class _Lowered(_Delegating, stages.Lowered):
    def compile(self, compiler_options: Kwargs | None = None, **options: Any) -> stages.Compiled:
        if compiler_options or _any_given(options):
            return self._own.compile(compiler_options, **options)
        return self._compile(self._own)


def _any_given(options: Kwargs) -> bool:
    return any(value is not None for value in options.values())


class BorrowedCompiled(stages.Compiled):
    """What `lowered.compile()` would give, run and described by an executable that exists.

    `borrowed` takes `captured` and then the leaves of the arguments. Anything else, such as an
    argument error or serializing, compiles `lowered` after all.
    """

    def __init__(
        self, lowered: stages.Lowered, borrowed: stages.Compiled, captured: Sequence[object]
    ):
        self.args_info, self.out_tree = lowered.args_info, lowered.out_tree
        self._own_lowered, self._borrowed, self._captured = lowered, borrowed, captured
        self._own_in_tree, self._borrowed_in_tree = lowered.in_tree, borrowed.in_tree

    @functools.cached_property
    def _own(self) -> stages.Compiled:
        return self._own_lowered.compile()

    def __getattr__(self, name: str) -> object:
        if name.startswith(("__", "_own")):
            raise AttributeError(name)
        return getattr(self._own, name)

    def __call__(self, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        leaves, tree = jax.tree.flatten((args, kwargs))
        if tree == self._own_in_tree:
            flat_args, flat_kwargs = self._borrowed_in_tree.unflatten([*self._captured, *leaves])
            try:
                results = self._borrowed(*flat_args, **flat_kwargs)
            except (TypeError, ValueError):
                pass  # JAX's own executable raises the same error below, with the user's names.
            else:
                return self.out_tree.unflatten(jax.tree.leaves(results))
        return self._own(*args, **kwargs)

    def as_text(self) -> str | None:
        return self._borrowed.as_text()

    def cost_analysis(self) -> object:
        return self._borrowed.cost_analysis()

    def memory_analysis(self) -> object:
        return self._borrowed.memory_analysis()

    def _for_inputs(self, values: PyTree) -> PyTree:
        leaves = self._borrowed_in_tree.flatten_up_to(values)
        return self._own_in_tree.unflatten(leaves[len(self._captured) :])

    def _for_outputs(self, values: PyTree) -> PyTree:
        return self.out_tree.unflatten(self._borrowed.out_tree.flatten_up_to(values))

    in_avals = property(lambda self: self._for_inputs(self._borrowed.in_avals))
    input_formats = property(lambda self: self._for_inputs(self._borrowed.input_formats))
    input_shardings = property(lambda self: self._for_inputs(self._borrowed.input_shardings))
    out_info = property(lambda self: self._for_outputs(self._borrowed.out_info))
    output_formats = property(lambda self: self._for_outputs(self._borrowed.output_formats))
    output_shardings = property(lambda self: self._for_outputs(self._borrowed.output_shardings))


def shardings_of(jitted: Any) -> Kwargs:
    """The `in_shardings` and `out_shardings` that `jax.jit` was given, with their layouts."""

    def given(side: str) -> PyTree:
        info = jitted._jit_info._asdict()
        pairs = zip(info[f"{side}_layouts_leaves"], info[f"{side}_shardings_leaves"], strict=True)
        leaves = [each if layout is None else Format(layout, each) for layout, each in pairs]
        return info[f"{side}_shardings_treedef"].unflatten(leaves)

    return {"in_shardings": given("in"), "out_shardings": given("out")}
