"""JAX's `Traced`, `Lowered` and `Compiled`, with a say in what gets compiled.

Each subclass leaves its slots unset and reads them from JAX's own object, so whatever it does not
override behaves as JAX's, including what JAX's other functions do with it.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import stages
from jax.experimental.layout import Format

Compile = Callable[[stages.Lowered], stages.Compiled]


class Traced(stages.Traced):
    """`traced`, whose default lowering is compiled by `compile`."""

    def __init__(self, traced: stages.Traced, compile: Compile) -> None:
        self._own, self._compile = traced, compile

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_own"), name)

    def lower(self, **options: Any) -> stages.Lowered:
        lowered = self._own.lower(**options)
        return lowered if _any_given(options) else _Lowered(lowered, self._compile)


class _Lowered(stages.Lowered):
    def __init__(self, lowered: stages.Lowered, compile: Compile) -> None:
        self._own, self._compile = lowered, compile

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_own"), name)

    def compile(self, compiler_options: Any = None, **options: Any) -> stages.Compiled:
        if compiler_options or _any_given(options):
            return self._own.compile(compiler_options, **options)
        return self._compile(self._own)


def _any_given(options: dict[str, Any]) -> bool:
    return any(value is not None for value in options.values())


class BorrowedCompiled(stages.Compiled):
    """What `lowered.compile()` would give, run and described by an executable that exists.

    `borrowed` takes `captured` and then the leaves of the arguments. Anything else, such as an
    argument error or serializing, compiles `lowered` after all.
    """

    def __init__(self, lowered: stages.Lowered, borrowed: stages.Compiled, captured: list[Any]):
        self.args_info, self.out_tree = lowered.args_info, lowered.out_tree
        self._own_lowered, self._borrowed, self._captured = lowered, borrowed, captured
        self._trees = lowered.in_tree, borrowed.in_tree

    @functools.cached_property
    def _own(self) -> stages.Compiled:
        return self._own_lowered.compile()

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("__", "_own")):
            raise AttributeError(name)
        return getattr(self._own, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        leaves, tree = jax.tree.flatten((args, kwargs))
        if tree == self._trees[0]:
            flat_args, flat_kwargs = self._trees[1].unflatten([*self._captured, *leaves])
            try:
                results = self._borrowed(*flat_args, **flat_kwargs)
            except (TypeError, ValueError):
                pass  # JAX's own says the same with the user's names.
            else:
                return self.out_tree.unflatten(jax.tree.leaves(results))
        return self._own(*args, **kwargs)

    def as_text(self) -> str | None:
        return self._borrowed.as_text()

    def cost_analysis(self) -> Any:
        return self._borrowed.cost_analysis()

    def memory_analysis(self) -> Any:
        return self._borrowed.memory_analysis()

    def _for_inputs(self, values: Any) -> Any:
        leaves = self._trees[1].flatten_up_to(values)
        return self._trees[0].unflatten(leaves[len(self._captured) :])

    def _for_outputs(self, values: Any) -> Any:
        return self.out_tree.unflatten(self._borrowed.out_tree.flatten_up_to(values))

    in_avals = property(lambda self: self._for_inputs(self._borrowed.in_avals))
    input_formats = property(lambda self: self._for_inputs(self._borrowed.input_formats))
    input_shardings = property(lambda self: self._for_inputs(self._borrowed.input_shardings))
    out_info = property(lambda self: self._for_outputs(self._borrowed.out_info))
    output_formats = property(lambda self: self._for_outputs(self._borrowed.output_formats))
    output_shardings = property(lambda self: self._for_outputs(self._borrowed.output_shardings))


def shardings_of(jitted: Any) -> dict[str, Any]:
    """The `in_shardings` and `out_shardings` that `jax.jit` was given, with their layouts."""

    def given(side: str) -> Any:
        info = jitted._jit_info._asdict()
        pairs = zip(info[f"{side}_layouts_leaves"], info[f"{side}_shardings_leaves"], strict=True)
        leaves = [each if layout is None else Format(layout, each) for layout, each in pairs]
        return info[f"{side}_shardings_treedef"].unflatten(leaves)

    return {"in_shardings": given("in"), "out_shardings": given("out")}
