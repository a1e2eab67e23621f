"""The rule for which numbers may be arguments of a shared program, and in which uses.

Sharing a number may change the last bits of a float, and nothing else. XLA simplifies around a
constant and cannot around an argument, so a number stays a literal when:

1. It is, or XLA would fold it into, a value that XLA simplifies: 0, 1, -1, an infinity, a NaN, or
   an exponent such as 2.
2. XLA may merge it with the constant applied just before, where that changes more than last bits.
3. Its last bits may differ by the time that a result is rounded to a whole number or put in a bin,
   or that two constants cancel.
4. It goes into a grid such as `linspace`'s, or is applied to a mask's large fill. The compiler may
   work those out ahead, and programs count on the result: that a grid ends at 0, or that a masked
   row equals its maximum. With an argument, a fused multiply-add leaves a remainder there.

A division, and a comparison of constants, are edited to do what they do with a literal. A use that
is merely slower with an argument is priced, so that the cache can weigh it against a compile.
"""

import functools
import math
import operator
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from safetrain._jax.edits import Edit, is_division
from safetrain._jax.folding import COMPARISONS, ELEMENTWISE, Scalar, fold, is_float
from safetrain._jax.jaxprs import Atom, array_type

_SIMPLIFIED_EXPONENTS = 0.5, 2, 3
# The last two are the comparisons by which `searchsorted` finds a bin.
_ROUNDINGS = frozenset({"floor", "ceil", "round", "rem", "le_to", "lt_to"})
# Primitives that change no element: those that rearrange one array, and those that combine several.
_MOVES = frozenset(
    {"broadcast_in_dim", "copy", "name", "pvary", "reshape", "slice", "squeeze", "stop_gradient"}
    | {"rev", "split", "stage", "tile", "transpose", "unstack"}
)
_JOINS = frozenset({"concatenate", "select_n", "stack"})
# XLA reorders consecutive operations of one family, and fuses a product with the sum after it.
_FAMILIES = {
    **dict.fromkeys(("add", "add_any", "sub"), "sum"),
    **dict.fromkeys(("mul", "div"), "product"),
    "pow": "power",
}
# Primitives that give one of their operands, or round once in a way that IEEE 754 fixes.
_EXACT = frozenset(
    {"abs", "clamp", "convert_element_type", "max", "min", "neg", "pad", *_JOINS}
    | {"add", "add_any", "sub", "mul", "div", "rem"}
)
_LOOKUPS = frozenset({"dynamic_slice", "gather"})
# Primitives that leave no rounding error for a later operation to fuse with.
_ERRORLESS = frozenset(
    {"ceil", "convert_element_type", "floor", "neg", "round", *_MOVES, *_LOOKUPS}
)
_FILLING = frozenset({"clamp", "max", "min", "pad", *_JOINS})
# XLA chooses the order of a contraction's sums, so no program can count on its last bits.
_CONTRACTIONS = frozenset({"dot_general", "conv_general_dilated"})
# For each use that is slower with an argument, the first operand that matters.
_SLOWER = {
    **{"rem": 1, "dynamic_slice": 1, "gather": 1, "dynamic_update_slice": 2},
    **dict.fromkeys(("igamma", "igammac", "regularized_incomplete_beta", "zeta", "polygamma"), 0),
}
# Constants such as `pi * count / steps` may overshoot or cancel by this factor, and be shared.
_LEEWAY = 256


NumberSet: TypeAlias = int
"""A set of a trace's numbers, with one bit for each number."""


class ValueInfo(NamedTuple):
    """What is known of one value of a jaxpr.

    Attributes:
        is_constant: If all numbers were literals, XLA would compute the value while compiling.
        scalar: What each element of such a constant is, if they are all equal and known.
        numbers: The numbers that a constant is computed from. For any other value, the numbers
            that were applied to it last.
        inexact: The numbers that, as arguments, may change the value's last bits.
        family: The kind of floating-point arithmetic that made the value, if any did.
        applied: The constant by which that arithmetic has shifted, scaled or raised the value.
        table: The elements, in any order, of a constant that is made from a small captured array.
        in_doubt: The numbers in a value that only some versions of XLA see to be a constant.
        is_fixed: The value depends on no argument, even if XLA leaves it to be computed.
        is_grid: It is fixed, and computed from the values of an `iota` or a `cumsum`.
        in_grid: The numbers that have so far only scaled such a grid, or changed it as integers.
        fill: If some elements are a large constant, as a mask leaves them, that constant's numbers.
    """

    is_constant: bool = False
    scalar: Scalar | None = None
    numbers: NumberSet = 0
    inexact: NumberSet = 0
    family: str | None = None
    applied: float | None = None
    table: np.ndarray | None = None
    in_doubt: NumberSet = 0
    is_fixed: bool = False
    is_grid: bool = False
    in_grid: NumberSet = 0
    fill: NumberSet | None = None

    @property
    def elements(self) -> np.ndarray | None:
        return self.table if self.scalar is None else self.scalar


UNKNOWN = ValueInfo()


class Verdict(NamedTuple):
    """What the rule says of one equation.

    Attributes:
        literal: The numbers that must stay literals.
        slower: The numbers that make the equation slower as arguments.
    """

    result: ValueInfo
    literal: NumberSet = 0
    slower: NumberSet = 0
    edit: Edit | None = None


def judge(eqn: JaxprEqn, operands: Sequence[ValueInfo]) -> Verdict:
    """Apply the rule to an equation that holds no call, branch or loop."""
    name = eqn.primitive.name
    if name == "iota":
        return Verdict(ValueInfo(is_fixed=True, is_grid=True))
    if name == "cumsum" and _are_fixed(operands):  # The other way to make a grid.
        operands = [operands[0]._replace(is_grid=True)]
    verdict = _judge_arithmetic(eqn, operands)
    if not eqn.outvars or name.startswith("random_"):
        return verdict
    if any(x.is_grid or x.in_grid for x in operands):
        verdict = _judge_grid(eqn, operands, verdict)
    elif operands and _are_fixed(operands):
        verdict = verdict._replace(result=verdict.result._replace(is_fixed=True))
    if name in _FILLING or any(x.fill is not None for x in operands):
        verdict = _judge_fill(eqn, operands, verdict)
    return verdict


def _are_fixed(operands: Sequence[ValueInfo]) -> bool:
    return all(x.is_constant or x.is_fixed for x in operands)


def _judge_grid(eqn: JaxprEqn, operands: Sequence[ValueInfo], verdict: Verdict) -> Verdict:
    """Case 4, for a grid. A rate may still scale one, as long as that only multiplies the data."""
    name, is_fixed = eqn.primitive.name, _are_fixed(operands)
    sources = operands[:1] if name in _LOOKUPS else operands
    is_grid = is_fixed and any(x.is_grid for x in sources)
    is_grid &= _dtype(eqn.outvars[0]) != np.bool_ and name not in _CONTRACTIONS
    pairs = zip(sources, eqn.invars, strict=False)
    numbers = union(x.in_grid for x, atom in pairs if is_grid or is_float(_dtype(atom)))
    if is_grid:
        numbers |= union(x.numbers | x.inexact for x in sources)
    is_product = _FAMILIES.get(name) == "product" or name in _CONTRACTIONS
    is_exact = name in _ERRORLESS or (is_grid and not is_float(_dtype(eqn.outvars[0])))
    in_grid = numbers if is_exact or (is_product and is_grid) else 0
    result = verdict.result._replace(is_fixed=is_fixed, is_grid=is_grid, in_grid=in_grid)
    literal = 0 if is_exact or is_product else numbers
    return verdict._replace(result=result, literal=verdict.literal | literal)


def _judge_fill(eqn: JaxprEqn, operands: Sequence[ValueInfo], verdict: Verdict) -> Verdict:
    """Case 4, for a fill, which the compiler follows until it is combined with other data."""
    name, aval = eqn.primitive.name, eqn.outvars[0].aval
    fills, literal = [x.fill for x in operands if x.fill is not None], 0
    if not (getattr(aval, "shape", ()) and is_float(_dtype(eqn.outvars[0]))):
        fills = []
    elif name in _FILLING:
        fills += [x.numbers for x in operands if _is_large(x)]
    elif name not in _ERRORLESS:
        if name in ELEMENTWISE and all(x.is_constant or x.fill is not None for x in operands):
            literal = union(fills) | union(x.numbers for x in operands if x.is_constant)
        else:
            fills = []
    result = verdict.result._replace(fill=union(fills) if fills else None)
    return verdict._replace(result=result, literal=verdict.literal | literal)


def _is_large(value: ValueInfo) -> bool:
    return value.scalar is not None and _LEEWAY < abs(value.scalar.item()) < math.inf


def _dtype(atom: Atom) -> Hashable:
    return getattr(atom.aval, "dtype", None)


def _judge_arithmetic(eqn: JaxprEqn, operands: Sequence[ValueInfo]) -> Verdict:
    name = eqn.primitive.name
    if name in _MOVES:
        return Verdict(operands[0])
    if name == "random_poisson":  # It rounds its rate to whole numbers.
        return Verdict(UNKNOWN, operands[1].numbers | operands[1].inexact)
    if name.startswith("random_") or not eqn.outvars:  # No seed is special.
        return Verdict(UNKNOWN)
    if name == "select_n" and (which := operands[0].scalar) is not None:
        chosen = operands[1 + min(max(int(which), 0), len(operands) - 2)]
        return Verdict(chosen, operands[0].numbers)
    if name in _JOINS and (same := _all_the_same(operands[name == "select_n" :])):
        return Verdict(same)
    if name in _FAMILIES:
        operands = list(map(_as_scalar, operands))
    is_constant = bool(operands) and all(x.is_constant for x in operands)
    scalars = [x.scalar for x in operands if x.scalar is not None]
    scalar = fold(eqn, scalars) if is_constant and len(scalars) == len(operands) else None
    if name in COMPARISONS and is_constant:
        return _compare_constants(eqn, operands, scalar)
    if name in ("eq", "ne"):  # XLA can decide no equality with an unknown value.
        return Verdict(UNKNOWN)

    gives_floats = is_float(_dtype(eqn.outvars[0]))
    result = _result(eqn, operands, is_constant, gives_floats)._replace(scalar=scalar)
    in_doubt = union(x.in_doubt for x in operands)
    if result.is_constant:
        table = _fold_tables(eqn, operands) if scalar is None else None
        result = result._replace(table=table, in_doubt=in_doubt)

    literal = slower = 0
    if scalar is None:  # The equation is left to run.
        slower = _slower(name, operands, gives_floats)
        # Case 1: a value that XLA simplifies.
        literal |= union(x.numbers for x in operands if is_special(x))
        if name == "pow" and _is_near(operands[1], _SIMPLIFIED_EXPONENTS):
            literal |= operands[1].numbers
        # Case 2: constants that XLA merges.
        if gives_floats and name in _FAMILIES and len(scalars) == 1:
            result, merged = _apply_constant(eqn, operands, result)
            literal |= merged
    is_sum = _FAMILIES.get(name) == "sum"
    if is_sum and _may_be_factored(eqn, *operands):
        literal |= union(x.numbers for x in operands)
    # Case 3: last bits that come to matter.
    if _rounds(eqn):
        literal |= union(x.inexact for x in operands)
    if is_sum and _cancel(operands[0], operands[1], -1 if name == "sub" else 1):
        literal |= result.numbers
    if is_division(eqn) and operands[1].is_constant:
        return Verdict(result, literal | in_doubt, slower, _division_edit(*operands))
    return Verdict(result, literal, slower)


def is_special(value: ValueInfo) -> bool:
    """Whether `value` is made from a number, and is 0, 1, -1, an infinity or a NaN."""
    if value.scalar is None or not value.numbers:
        return False
    size = abs(value.scalar.item())
    is_flushed = is_float(value.scalar.dtype) and size < jnp.finfo(value.scalar.dtype).tiny
    return bool(is_flushed) or not math.isfinite(size) or _is_near(value, (0, 1))


def union(sets: Iterable[NumberSet]) -> NumberSet:
    return functools.reduce(operator.or_, sets, 0)


def _as_scalar(value: ValueInfo) -> ValueInfo:
    """XLA takes an array of equal elements for a scalar."""
    table = value.table
    if table is None or not table.size or not (table == table.flat[0]).all():
        return value
    return value._replace(scalar=np.asarray(table.flat[0]))


def _all_the_same(parts: Sequence[ValueInfo]) -> ValueInfo | None:
    """The constant that `parts` make, if they are all one scalar."""
    if any(x.scalar is None or x.scalar != parts[0].scalar for x in parts):
        return None
    numbers = union(x.numbers for x in parts)
    inexact = union(x.inexact for x in parts)
    return parts[0]._replace(numbers=numbers, inexact=inexact, in_doubt=numbers)


def _fold_tables(eqn: JaxprEqn, operands: Sequence[ValueInfo]) -> np.ndarray | None:
    known = [x.elements for x in operands if x.elements is not None]
    is_aligned = len(known) == len(operands) and len({x.shape for x in known} - {()}) == 1
    return fold(eqn, known) if is_aligned else None


def _rounds(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name == "convert_element_type":
        return bool(jnp.issubdtype(eqn.params["new_dtype"], jnp.integer))
    return eqn.primitive.name in _ROUNDINGS


def _result(
    eqn: JaxprEqn, operands: Sequence[ValueInfo], is_constant: bool, gives_floats: bool
) -> ValueInfo:
    """Which numbers the result of `eqn` comes from, and which may change its last bits."""
    name, family = eqn.primitive.name, _FAMILIES.get(eqn.primitive.name)
    is_scalar = getattr(eqn.outvars[0].aval, "shape", None) == ()
    is_constant &= name in ELEMENTWISE or name in _EXACT or (is_scalar and not eqn.params)
    fresh = union(x.numbers for x in operands if x.is_constant)
    if not gives_floats or name in _CONTRACTIONS:
        return ValueInfo(is_constant, numbers=fresh if is_constant else 0)
    earlier = union(x.numbers for x in operands if not x.is_constant)
    inexact = union(x.inexact for x in operands)
    if name in _EXACT and family is None:
        computed = next((x.family for x in operands if x.family), None) if is_constant else None
        return ValueInfo(is_constant, None, fresh | earlier, inexact, computed)
    if family is not None:
        inexact |= earlier
    is_reordered = any(x.family and (x.is_constant or x.family == family) for x in operands)
    is_folded_quotient = name == "div" and operands[0].is_constant  # Exact or not, by XLA's order.
    if name not in _EXACT or is_reordered or is_folded_quotient:
        inexact |= fresh
    return ValueInfo(
        is_constant, None, fresh, inexact, family or ("other" if is_constant else None)
    )


def _compare_constants(
    eqn: JaxprEqn, operands: Sequence[ValueInfo], answer: Scalar | None
) -> Verdict:
    """A comparison's answer stays in the program, so that XLA drops what it switches off."""
    left, right = operands
    aval = array_type(eqn.outvars[0])
    numbers = left.numbers | right.numbers
    if answer is None:
        return Verdict(ValueInfo(True), 0 if aval.shape else numbers)
    is_close = left is not right and _cancel(left, right, -1)
    if not numbers or is_close or aval.sharding.mesh.manual_axes:
        return Verdict(ValueInfo(True, answer), numbers)
    return Verdict(ValueInfo(True, answer), edit=Edit.ALWAYS_TRUE if answer else Edit.ALWAYS_FALSE)


def _apply_constant(
    eqn: JaxprEqn, operands: Sequence[ValueInfo], result: ValueInfo
) -> tuple[ValueInfo, NumberSet]:
    """Follow a sum, product or power that has one constant operand.

    Returns:
        `result`, knowing what has been applied to it, and the numbers that must stay literals
        because XLA may merge this constant with the constant that was applied before.
    """
    name, is_first = eqn.primitive.name, operands[0].scalar is not None
    constant, other = operands if is_first else reversed(operands)
    assert constant.scalar is not None
    if constant.scalar.dtype.kind == "c" or (is_first and name in ("div", "pow")):
        return result, 0
    now, before = float(constant.scalar), other.applied
    if name == "div":
        now = 1 / now if now else math.inf
    if before is None or other.family != result.family:
        return result._replace(applied=-now if name == "sub" and not is_first else now), 0
    if result.family == "sum":
        difference = now - before if is_first else before - now
        total = difference if name == "sub" else before + now
        matters = abs(total) * _LEEWAY <= abs(before)
    else:
        total = before * now
        low, high = sorted((1, abs(total)))
        is_one = math.isclose(abs(total), 1, rel_tol=_tolerance(constant.scalar))
        matters = is_one or not low / _LEEWAY <= abs(before) <= high * _LEEWAY
    matters |= name == "pow" or constant.scalar.dtype == np.float16
    numbers = other.numbers | constant.numbers
    return result._replace(numbers=numbers, applied=total), numbers if matters else 0


def _may_be_factored(eqn: JaxprEqn, left: ValueInfo, right: ValueInfo) -> bool:
    """XLA makes `(a + b) * 8` of `a * 8 + b * 8`, whose terms may overflow in float16."""
    is_alike = left.family == right.family == "product" and left.applied == right.applied
    is_half = _dtype(eqn.outvars[0]) == np.float16
    return is_alike and is_half and left.applied is not None and _is_power_of_two(left.applied)


def _is_power_of_two(number: complex) -> bool:
    return math.frexp(abs(number))[0] == 0.5


def _slower(name: str, operands: Sequence[ValueInfo], gives_floats: bool) -> NumberSet:
    """The numbers that make the primitive `name` slower if they are arguments."""
    if name == "pow":  # LLVM takes a power of 2, 4 or 0.5 by a cheaper function.
        base = operands[0].scalar
        return operands[0].numbers if base is not None and _is_power_of_two(base.item()) else 0
    if name.startswith("scatter"):  # At constant indices XLA fuses it with its neighbours.
        return operands[1].numbers if operands[1].is_constant else 0
    first = 1 if name == "div" and not gives_floats else _SLOWER.get(name, len(operands))
    return union(x.numbers for x in operands[first:] if x.is_constant)


def _division_edit(dividend: ValueInfo, divisor: ValueInfo) -> Edit | None:
    """What makes a division by a constant round as it would if all numbers were literals."""
    if dividend.is_constant:
        return Edit.EXACTLY if dividend.numbers and not divisor.numbers else None
    return Edit.BY_RECIPROCAL if divisor.numbers else None


def _cancel(left: ValueInfo, right: ValueInfo, sign: int) -> bool:
    """Whether `left + sign * right` is anywhere as small as the rounding errors of its terms."""
    one, other = left.elements, right.elements
    if not (left.family or right.family) or one is None or other is None:
        return False
    if len({one.shape, other.shape} - {()}) > 1:
        return False
    with np.errstate(all="ignore"):
        near = np.isclose(one.astype(complex), -sign * other.astype(complex), _tolerance(one), 0)
    return bool((near & (one != 0) if near.shape else near).any())


def _is_near(value: ValueInfo, sizes: Sequence[float]) -> bool:
    """Whether the magnitude of `value` is one of `sizes`, to within its rounding errors."""
    if value.scalar is None:
        return False
    size, tolerance = abs(value.scalar.item()), _tolerance(value.scalar) if value.family else 0
    return any(math.isclose(size, each, rel_tol=tolerance) for each in sizes)


def _tolerance(scalar: Scalar) -> float:
    return 4 * float(jnp.finfo(scalar.dtype).eps) if is_float(scalar.dtype) else 0.0
