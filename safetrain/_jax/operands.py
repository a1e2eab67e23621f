"""How an equation passes operands to the jaxprs inside it, such as a loop's body.

Each primitive counts its operands in parameters of its own, so we can give further operands only to
the primitives that are listed here.
"""

import itertools
from collections.abc import Sequence
from typing import TypeVar

import jax
from jax.extend.core import JaxprEqn, Var

from safetrain._jax import jaxprs, originals, rules

T = TypeVar("T")

_CALLS = frozenset({"call", "closed_call", "eval_jaxpr", "jit", "remat2", "shard_map"})
_CALLS_AND_CONTROL_FLOW = _CALLS | {"scan", "while", "cond"}


def is_call(eqn: JaxprEqn) -> bool:
    """Whether `eqn` gives its operands to one jaxpr, and has that jaxpr's results."""
    return eqn.primitive in jaxprs.CUSTOM_DERIVATIVES or eqn.primitive.name in _CALLS


def barriers(eqn: JaxprEqn) -> Sequence[bool]:
    """For each operand of a call, whether a barrier hides it from XLA, as under `checkpoint`."""
    hidden = eqn.params.get("differentiated", False) and eqn.params["prevent_cse"]
    return hidden if isinstance(hidden, tuple) else [bool(hidden)] * len(eqn.invars)


def of_loop(eqn: JaxprEqn, operands: list[T]) -> tuple[list[T], list[T], list[T], list[T]]:
    """A loop's operands: the constants of its condition and of its body, its carry, its rows."""
    params = eqn.params
    counts: tuple[int, ...]
    if eqn.primitive.name == "while":
        counts = params["cond_nconsts"], params["body_nconsts"], len(operands)
    elif "num_consts" in params:  # Before jax 0.11.
        counts = 0, params["num_consts"], params["num_carry"]
    else:
        counts = 0, *map(len, params["ft_in"].unpack()[:2])
    first, second, third = itertools.accumulate(counts)
    return operands[:first], operands[first:second], operands[second:third], operands[third:]


def takes_operands(eqn: JaxprEqn) -> bool:
    """Whether `with_operands` can extend `eqn`, once a user's derivative rule is taken out."""
    if eqn.primitive in jaxprs.CUSTOM_DERIVATIVES:
        return rules.rule_key(eqn) is None  # JAX's own rule expects the operands that it has.
    # An effect on a reference may name it by its place among the operands.
    return eqn.primitive.name in _CALLS_AND_CONTROL_FLOW and all(
        type(atom.aval) is jax.core.ShapedArray for atom in eqn.invars
    )


def with_operands(eqn: JaxprEqn, extra: Sequence[Var]) -> JaxprEqn:
    """`eqn`, passing `extra` to each of its jaxprs, which must already take `extra` first."""
    params, old, count = dict(eqn.params), eqn.invars, len(extra)
    operands = [*extra, *old]

    def prepend(name: str, value: object) -> None:
        params[name] = (*[value] * count, *params[name])

    match eqn.primitive.name:
        case "jit":
            for name in ("in_shardings", "in_layouts", "donated_invars"):
                prepend(name, jaxprs.sample_equation(_plain_jit, 0.0).params[name][0])
        case "scan" if "num_consts" in params:  # Before jax 0.11.
            params["num_consts"] += count
        case "scan":
            consts, carry, xs = params["ft_in"].unpack()
            sample = jaxprs.sample_equation(_plain_scan, 0.0).params["ft_in"]
            group, scalar = type(sample), sample.unpack()[1]
            params["ft_in"] = group(group(*[scalar] * count, consts), carry, xs)
        case "while":
            split = params["cond_nconsts"]
            operands = [*extra, *old[:split], *extra, *old[split:]]
            params["cond_nconsts"] += count
            params["body_nconsts"] += count
        case "cond":
            operands = [old[0], *extra, *old[1:]]
        case "remat2" if isinstance(params["prevent_cse"], tuple):
            prepend("prevent_cse", False)
        case "shard_map":
            prepend("in_specs", jax.P())
    return eqn.replace(invars=operands, params=params)


def _plain_jit(x: jax.Array) -> jax.Array:
    return originals.jit(lambda x: -x)(x)


def _plain_scan(x: jax.Array) -> object:
    return jax.lax.scan(lambda carry, _: (-carry, None), x, length=2)
