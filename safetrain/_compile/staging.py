"""Trace a function, and find the program that computes the same thing."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.extend.core as jex
import numpy as np

from safetrain._compat import open_jaxpr, without_consts
from safetrain._compile import programs
from safetrain._compile.fingerprint import captures_arrays, detached, fingerprint
from safetrain._compile.intercept import intercept, untransformed
from safetrain._compile.keys import Key, is_plain, plain_key


@jax.tree_util.register_static
class _Settings:
    """Stands for one combination of the settings that JAX traces under."""


# JAX traces this once for each combination of x64, precision, mesh, default device and the rest,
# so the result identifies them all without our having to list them.
_settings = jax.jit(lambda: _Settings())


def settings() -> Hashable:
    """A key for the JAX settings in force on this thread."""
    return _settings.eval_shape()


class Staged:
    """A traced call.

    Attributes:
        jaxpr: Takes `captured`, then the leaves of the arguments.
        captured: The arrays that the function closed over.
        out_tree: The structure of its result.
        fingerprint: What it computes; None if it must not be shared.
    """

    def __init__(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        # A new function each time, since JAX would not run one that it has traced before.
        @functools.wraps(fn, updated=())
        def fresh(*args: Any, **kwargs: Any) -> Any:
            result = fn(*args, **kwargs)
            self.out_tree = jax.tree.structure(result)
            return result

        self.name = getattr(fn, "__name__", type(fn).__name__)
        closed = _hoist_inner_captures(jax.make_jaxpr(fresh)(*args, **kwargs))
        self.jaxpr = without_consts(closed)
        self.captured = list(closed.consts)

    @functools.cached_property
    def fingerprint(self) -> Any:
        return fingerprint(self.jaxpr)

    def capture_floats(self) -> None:
        """Turn the float literals of the top level into captured values, so that they may vary."""
        variables, values = [], []

        def lift(atom: Any) -> Any:
            if type(atom) is not jex.Literal or atom.aval.dtype != jax.typeof(0.0).dtype:
                return atom
            variables.append(jex.Var(atom.aval))
            values.append(float(atom.val) if atom.aval.weak_type else np.asarray(atom.val))
            return variables[-1]

        eqns = [eqn.replace(invars=list(map(lift, eqn.invars))) for eqn in self.jaxpr.eqns]
        self.jaxpr = self.jaxpr.replace(eqns=eqns, invars=[*variables, *self.jaxpr.invars])
        self.captured = [*values, *self.captured]

    def evaluate(self, *args: Any) -> Any:
        """Run or re-trace the equations one by one."""
        leaves = jax.tree.leaves(args)
        return self.out_tree.unflatten(jax.core.eval_jaxpr(self.jaxpr, (), *self.captured, *leaves))

    def shared_program(
        self, in_tree: Any, out_tree: Any, options: dict[str, Any], rules: Hashable = None
    ) -> programs.Program | None:
        """The cache's program for this call, or None where sharing cannot be shown safe.

        Args:
            in_tree: The structure that the program will be called with.
            out_tree: The structure that it returns; None for a list.
            options: For `jax.jit`.
            rules: Under a transformation, a key that determines the function's custom derivatives.
        """
        found = self.fingerprint
        if found is None:
            return None
        keep_rules = found.has_rules and not untransformed()
        if keep_rules and rules is None:
            return None

        def make() -> programs.Program:
            jaxpr = self.jaxpr
            if found.has_rules or found.captors:
                jaxpr = detached(jaxpr, keep_rules)
            return programs.Program(jaxpr, out_tree, options, self.name)

        variant = in_tree, out_tree, _options_key(options), settings(), keep_rules and rules
        key = Key(found.key, len(self.captured), variant)
        return programs.share(key, make, [captor.get() for captor in found.captors])


def run_shared(fn: Callable[..., Any], *args: Any, rules: Hashable = None) -> Any:
    """Trace `fn(*args)` and run it through the cache, or as plain JAX would if it cannot share."""
    staged = Staged(fn, *args)
    program = staged.shared_program(None, None, {}, rules)
    if program is None:
        return staged.evaluate(*args)
    leaves = jax.tree.leaves(args)
    results = programs.vouching(program.token, program.call, staged.captured, *leaves)
    return staged.out_tree.unflatten(results)


def _options_key(options: dict[str, Any]) -> Hashable:
    leaves, tree = jax.tree.flatten(options)
    return tree, *(plain_key(leaf) if is_plain(leaf) else leaf for leaf in leaves)


def _hoist_inner_captures(closed: Any) -> Any:
    """Inline the inner `jit`s that captured arrays, so that those become arguments too."""
    if not any(_hides_arrays(eqn.primitive, eqn.params) for eqn in closed.jaxpr.eqns):
        return closed
    return jax.make_jaxpr(functools.partial(_replay, closed))(*closed.in_avals)


def _hides_arrays(primitive: Any, params: dict[str, Any]) -> bool:
    if primitive is not jex.primitives.jit_p:
        return False
    shardings = *params["in_shardings"], *params["out_shardings"]
    if any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings):
        return False
    inner = params["jaxpr"]
    return captures_arrays(inner) or any(
        _hides_arrays(eqn.primitive, eqn.params) for eqn in inner.jaxpr.eqns
    )


def _replay(closed: Any, *args: Any) -> Any:
    def inline(primitive: Any, args: Any, params: dict[str, Any]) -> Any:
        if _hides_arrays(primitive, params):
            return _replay(params["jaxpr"], *args)
        return NotImplemented

    with intercept({jex.primitives.jit_p: inline}):
        return list(jax.core.eval_jaxpr(*open_jaxpr(closed), *args))
