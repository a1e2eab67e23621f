"""Say what changed between two calls or two programs, with a remedy only where one fits."""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from jax.extend.core import JaxprEqn

from safetrain._compile.report.descriptions import (
    Description,
    Fact,
    Facts,
    ProgramStep,
    StaticPart,
    line_of,
)
from safetrain._support import type_name

_StepPairs: TypeAlias = list[tuple[ProgramStep, ProgramStep, JaxprEqn | None]]
"""Each step of an old program, the new program's step in its place, and the new step's equation."""

_PAD = "If that is a batch's length, pad it to one of a few with safetrain.pad_to_bucket."
_AS_ARRAY = "If the function only computes with it, pass it as an array, as by `jnp.asarray`."
_BUILD_ONCE = "Jit the function that holds it once, outside the loop."
_FOR_FACTS = {
    "tree": "If it is data, give it the same keys and the same number of entries each time.",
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
    """Nothing says that the compiles will end."""
    FEW = enum.auto()
    """A number has become an argument, or a length has gone from one bucket to another."""
    LAYERS = enum.auto()
    """Axes were halved, or changed in different ways, as they are from one layer to the next."""


class Change(NamedTuple):
    """A difference, as a clause such as "`n` went from 7 to 8"."""

    what: str
    remedy: str = ""
    outlook: Outlook = Outlook.ENDLESS

    def __str__(self) -> str:
        return f"{self.what[0].upper()}{self.what[1:]}. {self.remedy}".strip()


def between_calls(old: Facts, new: Facts) -> Change | None:
    """Why a call did not find the trace of an earlier call, as far as its arguments tell."""
    changed = _changed(old, new, "settings", "tree", "type", "static", "field")
    if not changed:
        return None
    change, now = _of_fact(changed[0], old, new), new[changed[0]]
    if isinstance(now, StaticPart) and now.identity is None and now.text[-1].isdigit():
        return change._replace(remedy=f"{change.remedy} {_AS_ARRAY}")
    return change


def between_programs(
    old: Description, new: Description, equations: Sequence[JaxprEqn | None] = ()
) -> Change | None:
    """Why `new` did not find the program of `old`. `equations` tell the lines of its steps."""
    causes = ["settings", "tree", "type"]
    if old.steps is None or new.steps is None:
        changed = _changed(old.facts, new.facts, *causes, "static", "field", "count")
        return _of_fact(changed[0], old.facts, new.facts) if changed else None
    if changed := _changed(old.facts, new.facts, *causes):
        return _of_fact(changed[0], old.facts, new.facts)
    pairs = list(zip(old.steps, new.steps, equations, strict=False))
    change = _in_structure(pairs, len(old.steps), len(new.steps))
    if change is None and new.obstacle is not None:
        return Change(f"its program cannot be shared, since it has {new.obstacle}", _BUILD_ONCE)
    change = change or _in_numbers(pairs)
    if change is None and new.generation != old.generation:
        remedy = "Stop clearing the cache there, or raise its budget with configure_cache."
        return Change("it looks the same as before, and programs had been freed in between", remedy)
    # Which static value led to that change cannot be told, so all that changed are named.
    changed = _changed(old.facts, new.facts, "static", "field")
    statics = [each for each in changed if new.facts[each].identity is None][:4]
    if change is None or not statics:
        return change
    clauses = [_of_fact(each, old.facts, new.facts).what for each in statics]
    remedy = "It is static, so give it fewer values." if len(statics) == 1 else ""
    what = f"{', '.join(clauses)}, and {change.what}"
    return Change(what, change.remedy or remedy, change.outlook)


def _changed(old: Facts, new: Facts, *kinds: str) -> list[Fact]:
    """The facts of these kinds that differ, with plain data before other objects."""
    changed = [each for each in new if each.kind in kinds and old.get(each, new[each]) != new[each]]
    return sorted(
        changed,
        key=lambda x: (getattr(new[x], "identity", None) is not None, kinds.index(x.kind)),
    )


def _of_fact(fact: Fact, old_facts: Facts, new_facts: Facts) -> Change:
    old, new = old_facts[fact], new_facts[fact]
    subject = f"a static field of `{fact.name}`" if fact.kind == "field" else f"`{fact.name}`"
    match fact.kind:
        case "type":
            return _of_type(subject, old, new)
        case "settings":
            return Change(f"JAX's settings went from {old} to {new}")
        case "tree" if len(old) != len(new):
            old, new = f"{len(old)} leaves", f"{len(new)} leaves"
        case "tree":
            pairs = zip(old, new, strict=True)
            old, new = next((f"having `{a}`", f"`{b}`") for a, b in pairs if a != b)
        case _ if new.identity is not None:
            remedy = "If it is meant to be the same, build it once, outside the loop."
            return Change(f"{subject} is another {new.text}", remedy)
        case _:
            old, new = old.text, new.text
    return Change(f"{subject} went from {old} to {new}", _FOR_FACTS[fact.kind])


def _of_type(subject: str, old: Any, new: Any) -> Change:
    if not (hasattr(old, "weak_type") and hasattr(new, "weak_type")):
        return Change(f"the type of {subject} went from {old} to {new}")
    if old.shape != new.shape:
        what = f"the shape of {subject} went from {type_name(old)} to {type_name(new)}"
        moves = {pair for pair in zip(old.shape, new.shape, strict=False) if pair[0] != pair[1]}
        if len(old.shape) != len(new.shape):
            return Change(what, "", Outlook.LAYERS)
        if all(length >= 8 and length.bit_count() == 1 for move in moves for length in move):
            return Change(what, "", Outlook.FEW)
        is_pooled = all(length >= 8 and length // 2 == then for length, then in moves)
        is_one_length = len(moves) == 1 and not is_pooled
        return Change(what, _PAD, Outlook.ENDLESS if is_one_length else Outlook.LAYERS)
    if (old.dtype, old.weak_type) != (new.dtype, new.weak_type):
        before, after = (f"{'weak ' * each.weak_type}{each.dtype}" for each in (old, new))
        remedy = "Convert it to one dtype, as with `jnp.asarray(x, dtype)`."
        return Change(f"the dtype of {subject} went from {before} to {after}", remedy)
    return Change(f"the type of {subject} went from {old!r} to {new!r}")


def _at(step: ProgramStep, eqn: JaxprEqn | None) -> str:
    """Such as "`scan` at model.py:40"."""
    line = line_of(eqn)
    name = "the result" if step.name == "return" else f"`{step.name}`"
    return name if line is None else f"{name} at {line}"


def _in_structure(pairs: _StepPairs, old_count: int, new_count: int) -> Change | None:
    """The first step that differs in more than its numbers, and may be why later steps differ."""
    for before, after, eqn in pairs:
        if before.is_like(after):
            continue
        where = _at(after, eqn)
        if before.name != after.name and old_count != new_count:
            return Change(f"its operations went from {old_count} to {new_count}, first at {where}")
        if before.name != after.name:
            return Change(f"{where} took the place of `{before.name}`")
        if len(before.types) != len(after.types):
            counts = f"{len(before.types)} to {len(after.types)}"
            return Change(f"the number of operands of {where} went from {counts}")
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
            subject = where if after.name == "return" else f"an operand of {where}"
            return _of_type(subject, *types[0])
    return None


def _in_numbers(pairs: _StepPairs) -> Change | None:
    """The first changed constant that stays in the program, or else that became an argument."""
    changed = [
        (now.is_argument, f"a constant of {_at(after, eqn)} went from {then.text} to {now.text}")
        for before, after, eqn in pairs
        for then, now in zip(before.constants, after.constants, strict=False)
        if then.text != now.text and not (then.is_argument and now.is_argument)
    ]
    if not changed:
        return None
    is_argument, what = min(changed, key=lambda each: each[0])
    if is_argument:
        return Change(f"{what}, and is an argument from now on", "", Outlook.FEW)
    return Change(what, "It is part of the program there. Pass it in as an array.")
