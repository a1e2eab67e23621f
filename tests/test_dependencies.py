"""What `pyproject.toml` declares is what is imported, and a Flax that fails is explained."""

import ast
import re
import sys
import tomllib

import flax
import jax
import pytest

import safetrain
from safetrain._jax import flax_imports
from tests.optional_nnx import HAS_NNX
from tests.probes import ROOT, python

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]

# Where the name that is imported is not the name that is installed.
DISTRIBUTIONS = {
    "absl": "absl-py",
    "huggingface_hub": "huggingface-hub",
    "IPython": "ipython",
    "orbax": "orbax-checkpoint",
    "PIL": "pillow",
    "pynvml": "nvidia-ml-py",
    "sklearn": "scikit-learn",
}
# The folders that each list of requirements is for, and the extras that they may use besides.
USERS = {
    "dependencies": (["safetrain"], []),
    "bench": (["benchmarks"], ["libraries"]),  # A case that lacks a library names that extra.
    "libraries": (["benchmarks", "tests"], ["test"]),
    "examples": (["examples"], []),
    "test": (["tests", "tools"], []),
}
NOT_DECLARED = {
    "keras": "a rival that joins the benchmarks only where it is installed",
}
NOT_IMPORTED = {
    "ipython": "a test runs it in another process",
    "jaxlib": "JAX's arrays and trees are its types, which we reach through jax",
    "mypy": "a command",
    "pillow": "scikit-learn's load_sample_images needs it, and does not declare it",
    "pytest-xdist": "a plugin",
    "ruff": "a command",
}


def imported(*folders):
    """The distributions that the code in `folders` imports, apart from the project's own."""
    paths = [path for folder in folders for path in folder.rglob("*.py")]
    names = set()
    for node in (node for path in paths for node in ast.walk(ast.parse(path.read_text()))):
        match node:
            case ast.Import():
                names.update(alias.name for alias in node.names)
            case ast.ImportFrom(level=0):
                names.add(node.module)
            case ast.Call(ast.Attribute(attr="import_module"), [ast.Constant(name), *_]):
                names.add(name)
    own = {"safetrain", "benchmarks", "tests", "tools"}
    own |= {path.stem for path in paths if path.parent.name == "examples"}  # Scripts, side by side.
    tops = {name.partition(".")[0] for name in names} - own - sys.stdlib_module_names
    return {DISTRIBUTIONS.get(name, name) for name in tops}


def names_of(requirements, *, nested):
    """`nested` follows `safetrain[...]` into those extras."""
    names = set()
    for requirement in requirements:
        name, extras = re.match(r"([\w.-]+)(?:\[(.*?)\])?", requirement).groups()
        if name != "safetrain":
            names.add(name)
        elif nested:
            names = names.union(*(names_of(EXTRAS[e], nested=True) for e in extras.split(",")))
    return names


def mismatches(folders, requirements, others=()):
    """What is imported but not declared, and what is declared but not imported."""
    used = imported(*folders)
    undeclared = used - names_of([*requirements, *others], nested=True)
    return undeclared, names_of(requirements, nested=False) - used


def mismatches_of(group):
    folders, extras = USERS[group]
    others = [*PROJECT["dependencies"], *(each for extra in extras for each in EXTRAS[extra])]
    return mismatches([ROOT / name for name in folders], {**PROJECT, **EXTRAS}[group], others)


def test_what_is_imported_is_declared_and_what_is_declared_is_imported():
    assert {*USERS, "cuda", "cuda13", "sweeps"} == {"dependencies", *EXTRAS}
    found = {group: mismatches_of(group) for group in USERS}
    assert found["dependencies"] == (set(), {"jaxlib"})
    for group, (undeclared, unused) in found.items():
        assert undeclared <= NOT_DECLARED.keys(), f"declare these in {group}"
        assert unused <= NOT_IMPORTED.keys(), f"drop these from {group}"
    undeclared, unused = (set().union(*sets) for sets in zip(*found.values(), strict=True))
    assert (undeclared, unused) == (set(NOT_DECLARED), set(NOT_IMPORTED)), "a stale exception"


@pytest.mark.parametrize(
    "line",
    [
        "import os, chex.fake as fake",
        "def f():\n    from chex import assert_shape",
        "importlib.import_module('chex')",
    ],
)
def test_a_planted_mismatch_is_noticed(tmp_path, line):
    (tmp_path / "planted.py").write_text(f"import sklearn.datasets\nfrom . import near\n{line}")
    assert mismatches([tmp_path], ["scikit-learn>=1", "jaxlib[x]"]) == ({"chex"}, {"jaxlib"})
    assert mismatches([tmp_path], ["scikit-learn>=1", "chex"]) == (set(), set())


def test_the_cuda_extras():
    assert (EXTRAS["cuda13"], EXTRAS["cuda"]) == (["jax[cuda13]"], ["jax[cuda12]"])


def test_only_the_extras_that_need_nnx_bound_jax_and_the_remedy_has_their_bound():
    assert not any("<" in requirement for requirement in PROJECT["dependencies"])
    bound = "jax<" + ".".join(map(str, flax_imports.JAX_LIMIT))
    assert [name for name, extra in EXTRAS.items() if bound in extra] == ["bench", "examples"]


@pytest.mark.skipif(HAS_NNX, reason="this Flax can import NNX")
@pytest.mark.parametrize("code", ["from safetrain import nnx", "import safetrain.nnx"])
def test_on_the_newest_jax_nnx_is_refused_with_the_remedy(code):
    with pytest.raises(safetrain.UnsupportedJaxError, match=r'`pip install .*"jax<0\.12\.2"`'):
        exec(code, {})


def broken_flax(folder, module, code="import jax\njax.removed_name"):
    """The installed Flax, but for one module. Returns the environment that finds it."""
    (folder / "flax").mkdir()
    (folder / "flax/__init__.py").write_text(
        f"__path__.append({flax.__path__[0]!r})\nexec(open({flax.__file__!r}).read())"
    )
    (folder / f"flax/{module}.py").write_text(code)
    return {"PYTHONPATH": f"{folder}:{ROOT}"}


def message_for(module):
    return (
        f"flax {flax.__version__} does not work with jax {jax.__version__}: `import {module}` "
        "fails inside Flax (AttributeError: module 'jax' has no attribute 'removed_name'). Run "
        "`pip install --upgrade flax"
    )


REFUSED = """
import sys, safetrain
def refused(code):
    try:
        exec(code, globals())
    except safetrain.UnsupportedJaxError as error:
        assert isinstance(error.__cause__, AttributeError)
        print(error)
"""


@pytest.mark.full
def test_with_nnx_broken_all_else_works(tmp_path):
    code = """
import gc, weakref, flax.linen as nn, jax, numpy as np
def first_use():
    held = np.ones(1)
    [getattr(safetrain, name) for name in safetrain.__all__ if name != "nnx"]
    return weakref.ref(held)
held = first_use()
gc.collect()
assert held() is None
model, x = safetrain.Sequential([safetrain.Repeat(nn.Dense(2), 2)]), np.ones((2, 2), "float32")
params = model.init(jax.random.key(0), x)
call = lambda p, x: model.apply(p, x).mean(), params, safetrain.radam(0.1), x
safetrain.fit(*call, checkpoint_dir=sys.argv[1])
params = safetrain.load_checkpoint(sys.argv[1], params).params
np.testing.assert_allclose(safetrain.inference(model, params)(x), model.apply(params, x), 1e-5)
import functools
safetrain.fit(*call, wrt=functools.partial(lambda name, path, value: name in path, "bias"))
refused("from safetrain import nnx")
refused("import safetrain.nnx")
refused("safetrain.fit(*call, wrt='a_tag')")  # An NNX filter.
"""
    done = python("-c", REFUSED + code, tmp_path / "run", **broken_flax(tmp_path, "nnx"))
    assert done.stdout.count(message_for("flax.nnx")) == 3, done.stdout


def test_with_nnx_broken_a_star_import_and_help_leave_it_out(tmp_path):
    code = """
import inspect, pydoc, safetrain
from safetrain import *
assert "fit" in dict(inspect.getmembers(safetrain)) and "radam" in pydoc.render_doc(safetrain)
assert {"fit", "optax", "Repeat"} <= globals().keys() and "nnx" not in globals()
"""
    python("-c", code, **broken_flax(tmp_path, "nnx"))


def test_with_all_of_flax_broken_optax_works(tmp_path):
    code = """
from safetrain import jit, lax, optax, radam
assert not any(name.startswith("flax") for name in sys.modules)
for name in "Sequential", "TrainState", "inference", "nnx":
    refused(f"from safetrain import {name}")
"""
    done = python("-c", REFUSED + code, **broken_flax(tmp_path, "core"))
    assert done.stdout.count(message_for("flax")) == 4, done.stdout


def test_under_the_flag_the_error_keeps_its_type_and_gains_the_message(tmp_path):
    code = "try: import flax.nnx\nexcept AttributeError: print('caught')\nfrom flax import nnx"
    done = python("-m", "safetrain", "-c", code, check=False, **broken_flax(tmp_path, "nnx"))
    assert (done.returncode, done.stdout) == (1, "caught\n")
    assert done.stderr.splitlines()[-1].startswith(f"safetrain: {message_for('flax.nnx')}")


def error_from(module, code):
    with pytest.raises(Exception) as caught:
        exec(code, {"__name__": module})
    return caught.value


@pytest.mark.parametrize(
    ("module", "code", "is_explained"),
    [
        ("flax.nnx", "import jax.removed_module", True),
        ("flax.nnx", "from jax import removed_name", True),
        ("flax.nnx", "import a_package_that_is_not_installed", False),
        ("flaxen", "from jax import removed_name", False),
    ],
)
def test_only_a_failure_of_the_pair_is_explained(module, code, is_explained):
    assert bool(flax_imports.explanation(error_from(module, code))) == is_explained


def test_a_jax_beyond_the_bound_is_told_to_go_back(monkeypatch):
    monkeypatch.setattr(flax_imports, "JAX_LIMIT", (0, 1, 0))
    message = flax_imports.explanation(error_from("flax.nnx", "from jax import removed_name"))
    assert 'Run `pip install --upgrade flax "jax<0.1.0"`' in message
