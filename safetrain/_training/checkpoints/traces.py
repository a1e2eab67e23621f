"""The digest of a traced function. Unlike a `Fingerprint`, it means the same in another process."""

import enum
import types
from collections.abc import Iterable, Iterator, Sequence

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal, Primitive, Var

from safetrain._jax import jaxprs
from safetrain._jax.jaxprs import AnyJaxpr
from safetrain._training.digests import Digest

# The name of a function, and Python objects that a jaxpr among the same parameters was made from.
_SAYS_NOTHING_MORE = {"name", "computation", "ft_in", "ft_out"}
# A run may go on with other devices.
_PLACES = jax.sharding.Sharding, jax.sharding.Mesh, jax.sharding.AbstractMesh, jax.Device
_PLAIN = int | float | complex | str | bytes | slice | np.generic | np.dtype | None
_NAMED = enum.Enum | type | Primitive | jax.P
_DEEPEST_OBJECT = 8


def of_traces(traces: Iterable[AnyJaxpr], *others: object) -> Digest:
    """The digest of what `traces` compute, of the values that they captured, and of `others`."""
    walk = _JaxprParts()
    parts = [part for trace in traces for part in walk.jaxpr(trace)]
    return Digest.of([*parts, *others], walk.doubt)


class _JaxprParts:
    """Yields the parts of a jaxpr.

    Attributes:
        doubt: Set if a part that can change a result had to be left out.
    """

    doubt: str | None = None

    def jaxpr(self, jaxpr: AnyJaxpr) -> Iterator[object]:
        body, consts = jaxprs.open_jaxpr(jaxpr)
        numbers = {var: i for i, var in enumerate((*body.constvars, *body.invars))}

        def uses(atoms: Sequence[Var | Literal]) -> Iterator[object]:
            for atom in atoms:
                if isinstance(atom, Literal):
                    yield from self._value((atom.aval, atom.val))
                else:
                    yield numbers[atom]

        yield from self._value((consts, [var.aval for var in numbers]))
        for eqn in body.eqns:
            if eqn.outvars or not eqn.primitive.name.startswith("debug_"):  # A print has no result.
                yield eqn.primitive.name, len(eqn.invars)
                yield from uses(eqn.invars)
                yield from self._value((self._params(eqn), [var.aval for var in eqn.outvars]))
                for var in eqn.outvars:
                    numbers[var] = len(numbers)
        yield from uses(body.outvars)

    def _params(self, eqn: JaxprEqn) -> dict[str, object]:
        if "callback" in eqn.primitive.name:
            self.doubt = "it has a host callback"
            return {}
        # What a derivative's rule computes is in the trace of the gradient already.
        params = jaxprs.params_without_rule(eqn) if jaxprs.has_rule(eqn) else eqn.params
        return {name: x for name, x in params.items() if name not in _SAYS_NOTHING_MORE}

    def _value(self, value: object, depth: int = 0) -> Iterator[object]:
        if isinstance(value, jaxprs.JAXPR_TYPES):
            yield from self.jaxpr(value)
        elif isinstance(value, jax.Ref):
            yield value[...]
        elif isinstance(value, _PLAIN | _NAMED | jax.Array | np.ndarray):
            yield value
        elif isinstance(value, dict | set | frozenset):
            items = value.items() if isinstance(value, dict) else [(x, None) for x in value]
            yield from self._value(sorted(items, key=lambda item: repr(item[0])), depth)
        elif isinstance(value, tuple | list):
            yield "items", len(value)
            for item in value:
                yield from self._value(item, depth)
        elif isinstance(value, jax.core.AbstractValue):
            yield getattr(value, "shape", None), str(getattr(value, "dtype", None))
        elif not isinstance(value, _PLACES):
            yield from self._object(value, depth)

    def _object(self, value: object, depth: int) -> Iterator[object]:
        """JAX's own functions are known by their names, and its own objects by their fields."""
        named = value if isinstance(value, types.FunctionType) else type(value)
        yield named.__qualname__
        if not named.__module__.startswith(("jax.", "jaxlib.")) or depth > _DEEPEST_OBJECT:
            self.doubt = f"it holds the Python object {named.__qualname__}"
        elif isinstance(value, types.FunctionType):
            yield from self._value([x.cell_contents for x in value.__closure__ or ()], depth + 1)
        elif hasattr(value, "__dict__") or hasattr(value, "__slots__"):
            yield from self._value(object.__getstate__(value), depth + 1)
        elif " at 0x" in repr(value):
            self.doubt = f"it holds a {named.__qualname__} with a Python object inside"
        else:
            yield value
