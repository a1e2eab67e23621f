import jax
import jax.numpy as jnp
import pytest

from tests.probes import assert_same, gc_off, live_bytes, live_programs, no_compiles


def test_compile_probe_sees_a_planted_recompile():
    x = jnp.ones(3)
    with pytest.raises(AssertionError), no_compiles():
        jax.jit(lambda x: x + 1)(x)


def test_byte_probe_sees_an_array_planted_in_a_cycle():
    with gc_off():
        before = live_bytes()
        cycle = [jnp.ones(1000)]
        cycle.append(cycle)
        del cycle
        assert live_bytes() == before + 4000


def test_program_probe_sees_a_planted_program():
    x = jnp.ones(3)
    with gc_off():
        before = live_programs()
        planted = jax.jit(lambda x: x * 7)
        planted(x)
        assert live_programs() == before + 1


@pytest.mark.parametrize("other", [jnp.ones(2) * 1.001, jnp.ones(2, int), [jnp.ones(2)]])
def test_comparison_sees_values_dtypes_and_trees(other):
    with pytest.raises(AssertionError):
        assert_same(jnp.ones(2), other)
