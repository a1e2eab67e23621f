"""Blocks whose static attributes cannot be compared, such as a lambda of their own in each.

One loop runs one block's code. Only a trace can show that the others compute the same, so their
attributes are kept, and each call traces every version of the block.
"""

import functools
import gc
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from safetrain._compile.keys import array_key, is_plain, is_readable, plain_key
from safetrain._compile.tracing import TracedCall
from safetrain._heap import owned_by, walk
from safetrain._models.form import PlainPath, is_nnx
from safetrain._types import PyTree
from safetrain.errors import InvalidArgumentError


class AttributePath(NamedTuple):
    """Where a static value is inside a block.

    Attributes:
        path: To the module that has the attribute `name`.
        leaf: If that attribute also holds modules or variables, which of its leaves the value is.
    """

    path: PlainPath
    name: str
    leaf: int | None = None

    def __str__(self) -> str:
        return ".".join(map(str, (*self.path, self.name)))


class Difference(NamedTuple):
    """An attribute that is not the same object in every block, and its value in each."""

    place: AttributePath
    values: tuple[object, ...]


def find_differences(blocks: Sequence[nnx.Module]) -> tuple[Difference, ...]:
    """The attributes that take a trace to compare. Any other difference is refused now."""
    attributes = [dict(_static_attributes(block)) for block in blocks]
    _refuse_references_to(blocks, attributes)
    for i, own in enumerate(attributes):
        if own.keys() != attributes[0].keys():
            raise _refusal(i, "has other attributes or submodules")
    differences = []
    for place, first in attributes[0].items():
        values = tuple(own[place] for own in attributes)
        for i, value in enumerate(values):
            if not _is_same(value, first) and _is_data(value) and _is_data(first):
                raise _refusal(i, f"has {place}={value!r} instead of {first!r}")
        if not all(_is_same(value, first) for value in values):
            differences.append(Difference(place, values))

    graphs = []
    for i, block in enumerate(blocks):
        if differences:
            block = nnx.clone(block)
            set_attributes(block, differences, 0)
        graphs.append(nnx.graphdef(block))
        if graphs[i] != graphs[0]:
            raise _refusal(i, "is built differently, or its variables have other metadata or hooks")
    return tuple(differences)


def _refuse_references_to(
    blocks: Sequence[nnx.Module], attributes: list[dict[AttributePath, object]]
) -> None:
    """A function that closes over its block would go on using that, and not the stacked copy."""
    originals = {id(node) for block in blocks for _, node in nnx.iter_graph(block) if is_nnx(node)}
    seen: dict[int, object] = {}
    for i, own in enumerate(attributes):
        for place, value in own.items():
            reached = walk([value], lambda x: filter(gc.is_tracked, owned_by(x)), seen)
            if not originals.isdisjoint(map(id, reached)):
                raise InvalidArgumentError(
                    f"block {i}'s {place} refers to the block itself. Repeat runs a stacked "
                    "copy, whose training and mode that function would never see. Make it a "
                    "method of the block, or have it close over plain values."
                )


def still_different(block: nnx.Module, differences: Sequence[Difference]) -> list[Difference]:
    """Leave out the attributes that have since been set on `block`, and so for every layer."""
    now = dict(_static_attributes(block)) if differences else {}
    return [d for d in differences if d.place in now and _is_same(now[d.place], d.values[0])]


def set_attributes(block: nnx.Module, differences: Sequence[Difference], layer: int) -> None:
    """Give `block` the attributes that `layer` was built with."""
    modules = dict(_modules(block)) if differences else {}
    for place, values in differences:
        attributes, value = vars(modules[place.path]), values[layer]
        if place.leaf is not None:
            leaves, tree = jax.tree.flatten(attributes[place.name], _is_state)
            leaves[place.leaf] = value
            value = tree.unflatten(leaves)
        attributes[place.name] = value


def run_layer(
    index: jax.Array, apply: Callable[[int], PyTree], differences: Sequence[Difference]
) -> PyTree:
    """`apply(index)` for a traced `index`, by the code of layer 0 if all layers' traces agree."""
    traces = [TracedCall.of(functools.partial(apply, i)) for i in range(len(differences[0].values))]
    verdicts = [_computes_the_same(trace, traces[0]) for trace in traces]
    if False in verdicts:
        names = ", ".join(str(each.place) for each in differences)
        raise _refusal(verdicts.index(False), f"computes something else, because of its {names}")
    if all(verdicts):
        return traces[0].evaluate()
    # A callback or a user's derivative rule may differ unseen, so each layer runs its own code.
    return jax.lax.switch(index, [trace.evaluate for trace in traces])


def _computes_the_same(one: TracedCall, other: TracedCall) -> bool | None:
    """None where the traces cannot tell."""
    a, b = one.fingerprint, other.fingerprint
    if a is None or b is None or a.inner_jaxprs_with_consts or b.inner_jaxprs_with_consts:
        return None
    if a.has_callbacks or b.has_callbacks or one.jaxpr.effects or other.jaxpr.effects:
        return None
    if (a.key, one.out_tree) != (b.key, other.out_tree):
        return False
    if not all(map(_is_same_array, one.captured, other.captured)):
        return False
    return None if a.has_user_rules else True


def _refusal(layer: int, how: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"block {layer} differs from block 0: it {how}. All layers of a Repeat run the same code. "
        "Keep what differs in an nnx.Variable, or use nnx.Sequential."
    )


def _modules(block: nnx.Module) -> Iterator[tuple[PlainPath, nnx.Pytree]]:
    return ((path, node) for path, node in nnx.iter_graph(block) if isinstance(node, nnx.Pytree))


def _static_attributes(block: nnx.Module) -> Iterator[tuple[AttributePath, object]]:
    for path, module in _modules(block):
        for name, value in vars(module).items():
            if name.startswith("_pytree__"):
                continue
            leaves = jax.tree.leaves(value, _is_state)
            if not any(map(_is_state, leaves)):
                yield AttributePath(path, name), value
            else:
                for i, leaf in enumerate(leaves):
                    if not _is_state(leaf):
                        yield AttributePath(path, name, i), leaf


def _is_state(node: object) -> bool:
    return isinstance(node, nnx.Pytree | nnx.Variable | jax.Array | np.ndarray)


def _is_data(value: object) -> bool:
    """Whether `value` is made of numbers, strings and the like, which need no trace to compare."""
    if type(value) is tuple or type(value) is list:
        return all(map(_is_data, value))
    return all(map(_is_data, value.items())) if type(value) is dict else is_plain(value)


def _is_same(a: Any, b: Any) -> bool:
    """Not `==`, which a dataclass answers from its declared fields alone."""
    if a is b:
        return True
    if type(a) is dict and type(b) is dict:
        return a.keys() == b.keys() and all(_is_same(a[key], b[key]) for key in a)
    if type(a) in (tuple, list) and type(a) is type(b):
        return len(a) == len(b) and all(map(_is_same, a, b))
    return is_plain(a) and is_plain(b) and plain_key(a) == plain_key(b)


def _is_same_array(a: object, b: object) -> bool:
    return a is b or (is_readable(a) and is_readable(b) and array_key(a) == array_key(b))
