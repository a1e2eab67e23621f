import gc
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import optax

from tests.probes import gc_off, installed, live_bytes, no_compiles


def test_what_a_dropped_function_closed_over_is_freed_at_once():
    def trial(scale):
        weights = jnp.full(4096, scale)
        jitted = jax.jit(lambda x: (weights * x).sum())
        return jitted(1.0).item(), jitted

    with installed():
        trial(3.0)
        with gc_off(), no_compiles():
            before = live_bytes()
            total, kept = trial(2.0)
            assert total == 8192 and live_bytes() > before
            del kept
            assert live_bytes() == before


def test_a_replaced_method_frees_its_object_at_once():
    class Model:
        def apply(self, x):
            return self.weights * x

    with installed(), gc_off():
        model = Model()
        model.weights = jnp.ones(4096)
        refs = weakref.ref(model), weakref.ref(model.weights)
        for _ in range(2):
            jitted = jax.jit(model.apply)
            assert jitted(2.0)[0] == 2
        del model
        assert all(ref() is not None for ref in refs)
        del jitted
        assert all(ref() is None for ref in refs)


def test_a_static_optimizer_goes_with_its_schedule():
    with installed():
        step = eqx.filter_jit(lambda tx, x: tx.update(x, tx.init(x))[0])
        schedule = lambda count: 0.5
        ref = weakref.ref(schedule)
        assert step(optax.sgd(schedule), jnp.ones(())) == -0.5
        del schedule
        gc.collect()
        assert ref() is None
