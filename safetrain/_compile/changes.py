"""Say what changed between two calls or two programs, with a remedy only where one fits."""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn

from safetrain._compile.descriptions import Description, Fact, Facts, Step, line_of

_PAD = "If that is a batch's length, pad it to one of a few with safetrain.pad_to_bucket."
_AS_ARRAY = "If it is a counter or a rate, pass it as an array, such as `jnp.asarray(n)`."
_BUILD_ONCE = "Jit the function that holds it once, outside the loop."
_FOR_FACTS = {
    "tree": "Give it the same keys and the same number of entries each time, or stack them.",
    "static": "It is static, so each value has a trace of its own.",
    "field": "Each value of a static field has a trace of its own.",
    "count": "If it sets a length, give it fewer values.",
}
_FOR_PARAMETERS = {
    ("scan", "length"): (
        "Each length is a program. Pad the sequence with safetrain.pad_to_bucket, or loop with "
        "`fori_loop` up to a bound that is an array."
    ),
    ("integer_pow", "y"): "Each whole exponent is a program. Pass it as an array, or as a float.",
}


class Outlook(enum.Enum):
    """What a change suggests about the programs that are still to come."""

    ENDLESS = enum.auto()
    """Nothing says that they will end."""
    FEW = enum.auto()
    """A number has become an argument, or a length has gone from one bucket to another."""
    LAYERS = enum.auto()
    """Axes changed in different ways, as they do from one layer of a model to the next."""


class Change(NamedTuple):
    """A difference, as a clause such as "`n` went from 7 to 8"."""

    what: str
    remedy: str = ""
    outlook: Outlook = Outlook.ENDLESS

    def __str__(self) -> str:
        return f"{self.what[0].upper()}{self.what[1:]}. {self.remedy}".strip()


def between_calls(old: Facts, new: Facts) -> Change | None:
    """Why a call did not find the trace of an earlier one, as far as its arguments tell."""
    change = _first(old, new, "settings", "tree", "type")
    if change is None and (change := _first(old, new, "static", "field")):
        is_number = change.what[-1].isdigit() and " with hash " not in change.what
        return change._replace(remedy=f"{change.remedy} {_AS_ARRAY if is_number else ''}".strip())
    return change


def between_programs(
    old: Description, new: Description, equations: Sequence[JaxprEqn | None] = ()
) -> Change | None:
    """Why `new` did not find the program of `old`. `equations` tell the lines of its steps."""
    if change := _first(old.facts, new.facts, "settings", "tree", "type"):
        return change
    static = _first(old.facts, new.facts, "static", "field")
    if old.steps is None or new.steps is None:
        return static or _first(old.facts, new.facts, "count")
    change = _in_structure(old.steps, new.steps, equations)
    if change is None and new.obstacle is not None:
        return Change(f"its program cannot be shared, since it has {new.obstacle}", _BUILD_ONCE)
    if change is None and new.digest is not None and new.digest == old.digest:
        remedy = "Stop clearing the cache there, or raise its budget with configure_cache."
        return Change("the same program had been freed in between", remedy)
    change = change or _in_numbers(old.steps, new.steps, equations)
    if change is None or static is None or " with hash " in static.what:
        return change
    remedy = change.remedy or "It is static, so give it fewer values."
    return Change(f"{static.what}, and {change.what}", remedy, change.outlook)


def _first(old: Facts, new: Facts, *kinds: str) -> Change | None:
    """The first change among the facts of these kinds. One with values is told before a hash."""
    changed = [each for each in new if each.kind in kinds and old.get(each, new[each]) != new[each]]
    changed.sort(key=lambda each: (kinds.index(each.kind), " with hash " in str(new[each])))
    return _of_fact(changed[0], old[changed[0]], new[changed[0]]) if changed else None


def _of_fact(fact: Fact, old: Any, new: Any) -> Change:
    subject = f"`{fact.name}`"
    if fact.kind == "type":
        return _of_type(subject, old, new)
    if fact.kind == "settings":
        return Change(f"JAX's settings went from {old} to {new}")
    if fact.kind == "field":
        subject = f"a static field of {subject}"
    elif fact.kind == "tree" and len(old) != len(new):
        old, new = f"{len(old)} leaves", f"{len(new)} leaves"
    elif fact.kind == "tree":
        old, new = next(
            (f"having `{a}`", f"`{b}`") for a, b in zip(old, new, strict=True) if a != b
        )
    return Change(f"{subject} went from {old} to {new}", _FOR_FACTS[fact.kind])


def _of_type(subject: str, old: Any, new: Any) -> Change:
    if not (hasattr(old, "weak_type") and hasattr(new, "weak_type")):
        return Change(f"the type of {subject} went from {old} to {new}")
    before, after = (f"{each.dtype}{list(each.shape)}" for each in (old, new))
    if old.shape != new.shape:
        what = f"the shape of {subject} went from {before} to {after}"
        moves = {pair for pair in zip(old.shape, new.shape, strict=False) if pair[0] != pair[1]}
        if len(old.shape) != len(new.shape):
            return Change(what, "", Outlook.LAYERS)
        if all(length >= 8 and length.bit_count() == 1 for move in moves for length in move):
            return Change(what, "", Outlook.FEW)
        return Change(what, _PAD, Outlook.ENDLESS if len(moves) == 1 else Outlook.LAYERS)
    if (old.dtype, old.weak_type) != (new.dtype, new.weak_type):
        before, after = (f"{'weak ' * each.weak_type}{each.dtype}" for each in (old, new))
        remedy = "Convert it to one dtype, as with `jnp.asarray(x, dtype)`."
        return Change(f"the dtype of {subject} went from {before} to {after}", remedy)
    return Change(f"the type of {subject} went from {old!r} to {new!r}")


def _at(step: Step, eqn: JaxprEqn | None) -> str:
    line = line_of(eqn)
    name = "the result" if step.name == "return" else f"`{step.name}`"
    return name if line is None else f"{name} at {line}"


def _in_structure(
    old: list[Step], new: list[Step], equations: Sequence[JaxprEqn | None]
) -> Change | None:
    """The first step that differs in more than its numbers. Later ones may only follow from it."""
    for before, after, eqn in zip(old, new, equations, strict=False):
        if before[:3] == after[:3]:
            continue
        where = _at(after, eqn)
        if before.name != after.name or len(before.types) != len(after.types):
            if len(old) != len(new):
                return Change(
                    f"its operations went from {len(old)} to {len(new)}, first at {where}"
                )
            return Change(f"{where} took the place of another `{before.name}`")
        earlier = dict(before.params)
        params = [(name, text) for name, text in after.params if earlier.get(name, text) != text]
        types = [pair for pair in zip(before.types, after.types, strict=True) if pair[0] != pair[1]]
        # An operand's shape explains a parameter such as `new_sizes`, but not a loop's length.
        for name, text in sorted(params, key=lambda param: param[0] != "length"):
            if not types or name == "length":
                what = f"the {'exponent' if name == 'y' else name} of {where}"
                remedy = _FOR_PARAMETERS.get((after.name, name), "")
                return Change(f"{what} went from {earlier[name]} to {text}", remedy)
        if types:
            return _of_type(
                where if after.name == "return" else f"an operand of {where}", *types[0]
            )
    return None


def _in_numbers(
    old: list[Step], new: list[Step], equations: Sequence[JaxprEqn | None]
) -> Change | None:
    """A constant that changed and stays in the program, or else one that became an argument."""
    changed = [
        (now.is_argument, f"a constant of {_at(after, eqn)} went from {then.text} to {now.text}")
        for before, after, eqn in zip(old, new, equations, strict=False)
        for then, now in zip(before.constants, after.constants, strict=False)
        if then.text != now.text and not (then.is_argument and now.is_argument)
    ]
    if not changed:
        return None
    is_argument, what = min(changed, key=lambda each: each[0])
    if is_argument:
        return Change(f"{what}, and is an argument from now on", "", Outlook.FEW)
    return Change(what, "It is part of the program there. Pass it in as an array.")
