import inspect
import pickle
import re
import sys
import traceback
import types

import chex
import cloudpickle
import jax
import jax.numpy as jnp
import optax
import pytest

import safetrain
from safetrain._install import state
from tests.optional_nnx import HAS_NNX, nnx
from tests.probes import installed, python, take_subprocess_fallbacks

X = jnp.arange(4.0)


def names():
    public = ("jax", "optax", "flax", "multiprocessing")
    modules = [m for name, m in list(sys.modules.items()) if name.startswith(public)]
    return {(m.__name__, k): v for m in modules for k, v in vars(m).items() if callable(v)}


def test_only_public_names_change_and_all_come_back():
    before, finders = names(), sys.meta_path[:]
    with installed():
        once = names()
        safetrain.install()
        changed = {key for key, value in before.items() if once[key] is not value}
        assert all(names()[key] is once[key] for key in [("jax", "jit"), ("optax", "adam")])
        for key in changed:
            assert not any(part.startswith("_") for part in [*key[0].split("."), key[1]]), key
            assert inspect.signature(once[key]) == inspect.signature(before[key]), key
            spec = inspect.getfullargspec(inspect.unwrap(before[key]))
            assert inspect.getfullargspec(once[key]) == spec, key
            assert once[key].__doc__ == before[key].__doc__, key
            assert pickle.loads(pickle.dumps(once[key])) is once[key], key
        assert b"safetrain" not in pickle.dumps([once[key] for key in changed])
    assert {"radam", "muon"} <= {name for _, name in changed}
    assert {key for key in changed if key[0].startswith("jax")} == {("jax", "jit")}
    assert (("flax.nnx", "jit") in changed) == HAS_NNX
    after = names()
    assert all(after[key] is value for key, value in before.items()) and sys.meta_path == finders


def test_a_name_that_was_imported_meanwhile_steps_aside():
    with installed():
        from jax import jit

        kept = jit(lambda x: x + 1)
        assert type(kept) is not type(jnp.sin)
    assert type(jit(abs)) is type(jax.jit(abs)) and kept(1) == 2


def test_options_stay_until_they_are_changed():
    with installed(strict=True):
        safetrain.install()
        assert state.strict
        with pytest.raises(safetrain.InvalidArgumentError, match="strict must be True or False"):
            safetrain.install(strict="no")
    assert not state.strict


def test_anothers_patch_is_left_alone():
    scan = jax.extend.core.primitives.scan_p
    original = scan.impl
    with installed():
        ours = scan.impl
        theirs = scan.def_impl(lambda *args, **params: ours(*args, **params))
    try:
        assert scan.impl is theirs and jax.lax.scan(lambda c, x: (c + x, x), 0.0, X)[0] == 6
    finally:
        scan.def_impl(original)


def test_it_says_which_libraries_it_is_too_late_for(monkeypatch):
    sources = {
        "by_name": "from jax import jit",
        "decorated": "import jax\nclass Model:\n    step = jax.jit(lambda self: 0)",
        "in_time": "import jax\nfrom jax.numpy import sin\ndef f(x): return jax.jit(abs)(x)",
        "in_time_too": "from jax import grad\nfrom jax.lax import scan\nfrom optax import radam",
    }
    for name, source in sources.items():
        monkeypatch.setitem(sys.modules, name, types.ModuleType(name))
        exec(source, vars(sys.modules[name]))
    with pytest.warns(safetrain.LateInstallWarning, match="by_name, .*decorated") as caught:
        safetrain.install()
    safetrain.uninstall()
    assert "in_time" not in str(caught[0].message) and caught[0].filename == __file__


@pytest.mark.full
@pytest.mark.parametrize(
    "first",
    [
        "import jax",
        "from flax import nnx",
        "from safetrain import fit, jit",
        "import safetrain.nnx",
        "from safetrain import optax",
        "import safetrain.lax",
    ],
)
def test_imports_may_come_in_any_order_and_start_no_back_end(first):
    rest = "import jax, optax; from flax import nnx; import safetrain.optax, safetrain.nnx"
    check = "print({f.__globals__['__package__'] for f in (jax.jit, optax.adam, nnx.jit)})"
    check += (
        "; print(type(jax.__loader__).__name__, safetrain.optax.sgd(1) == safetrain.optax.sgd(1))"
    )
    for steps in ([first, "safetrain.install()"], ["safetrain.install()", first]):
        code = "; ".join(["import safetrain", *steps, rest, check])
        done = python("-W", "error", "-c", code, JAX_PLATFORMS="none_such")
        assert (done.stdout, done.stderr) == ("{'safetrain'}\nSourceFileLoader True\n", "")


@pytest.mark.full
def test_a_jax_that_has_changed_is_left_as_it_is():
    code = """
import jax.extend.core, safetrain
del jax.extend.core.primitives.scan_p
safetrain.install()
import optax
print(jax.jit(abs)(-1), type(jax.jit(abs)).__name__, type(optax.sgd(1).update).__name__)
"""
    done = python("-c", code)
    assert done.stdout == "1 PjitFunction function\n" and "leaves jax as it is" in done.stderr
    assert take_subprocess_fallbacks()


def test_a_jitted_function_passes_for_jaxs():
    double = lambda x: 2 * x
    theirs = jax.jit(double)
    with installed():
        ours = jax.jit(double)
        assert set(dir(theirs)) - {"__vectorcalloffset__"} <= {
            name for name in dir(theirs) if hasattr(ours, name)
        }
        assert repr(ours) == repr(theirs) and isinstance(ours, jax.stages.Wrapped)
        assert cloudpickle.loads(cloudpickle.dumps(ours))(2) == 4
        with pytest.raises(ValueError, match="must not wrap"):
            chex.assert_max_traces(ours, 1)
        for bad in (lambda: jax.jit(3), lambda: jax.jit(double, 0), lambda: jax.jit(statics=0)):
            with pytest.raises(TypeError, match=r"callable|jit\(\)"):
                bad()


def test_a_caught_error_has_no_frame_of_ours_unless_jaxs_filter_is_off():
    def files():
        fails = lambda x, n: jax.lax.cond(True, lambda: {}[0], lambda: x)
        with pytest.raises(KeyError) as caught:
            jax.grad(jax.jit(fails, static_argnums=1))(1.0, 2)
        return {frame.filename for frame in traceback.extract_tb(caught.value.__traceback__)}

    before = jax.config.jax_traceback_filtering
    with installed():
        try:
            jax.config.update("jax_traceback_filtering", "quiet_remove_frames")
            assert files() == {__file__}
            jax.config.update("jax_traceback_filtering", "off")
            assert any(file.endswith("dispatch.py") for file in files())
        finally:
            jax.config.update("jax_traceback_filtering", before)


def test_an_optimizer_is_shown_as_upstreams():
    shown = lambda: re.sub("0x[0-9a-f]+", "", repr(optax.nadam(0.1)))  # A `functools.partial`.
    before = shown()
    with installed():
        assert shown() == before and optax.nadam.__name__ == "nadam"


def test_classes_stay_upstreams():
    square = lambda x: jax.lax.map(lambda x: x**2, x[None])
    before = optax.MultiSteps, nnx.RNN, nnx.Optimizer, type(jax.vjp(square, X)[1])
    with installed():
        assert before == (optax.MultiSteps, nnx.RNN, nnx.Optimizer, type(jax.vjp(square, X)[1]))
