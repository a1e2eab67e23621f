import ast
import graphlib
import importlib
import inspect
import json
import re
import types

import optax as upstream
import pytest

import safetrain
from safetrain import optax
from tests.optimizers.test_table import public
from tests.optional_nnx import HAS_NNX
from tests.probes import ROOT, python

PACKAGE = ROOT / "safetrain"
# From the top. Imports point down, or sideways without a cycle. The name "" is the package's root.
LAYERS = [
    {"", "__main__", "_bench"},
    {"optax", "nnx", "lax"},
    {"_install"},
    {"_training", "_inference", "_nnx", "_layers", "_optimizers"},
    {"_models", "_buckets"},
    {"_compile"},
    {"_guard"},
    {"_jax"},
    {"_types", "_heap", "_whose", "_tracebacks", "_support", "errors"},
]
DEPTHS = {part: depth for depth, layer in enumerate(LAYERS) for part in layer}


@pytest.fixture(scope="module")
def modules():
    """The syntax tree of each of the library's files, by a name such as `safetrain.lax`."""
    return {
        ".".join(path.relative_to(ROOT).with_suffix("").parts): ast.parse(path.read_text())
        for path in sorted(PACKAGE.rglob("*.py"))
    }


def test_importing_starts_no_back_end_and_loads_no_flax():
    code = "import sys; from safetrain import optax, radam; assert 'flax' not in sys.modules\n"
    code += "import safetrain; [getattr(safetrain, name) for name in safetrain.__all__]"
    python("-c", code, JAX_PLATFORMS="none_such")
    planted = python("-c", "import jax; jax.devices()", check=False, JAX_PLATFORMS="none_such")
    assert planted.returncode


def test_importing_changes_nothing_outside_safetrain(tmp_path):
    planted = {
        "setting jax_enable_x64": "import jax; jax.config.update('jax_enable_x64', True)",
        "jax.lax.cond": "import jax; jax.lax.cond = None",
        "optax.adam": "import optax; del optax.adam",
        "primitive sin.impl": "import jax; jax.lax.sin_p.def_impl(print)",
        "primitive cos.bind": "import jax; jax.lax.cos_p.bind = print",
        "file planted": "open('planted', 'w').close()",
    }
    if HAS_NNX:
        planted["flax.nnx.jit"] = "from flax import nnx; nnx.jit = None"
        planted["flax.nnx.module.Module.eval"] = "from flax import nnx; nnx.Module.eval = None"
    code = "from safetrain import *; from safetrain.optax import *; from safetrain.lax import *"
    done = python("-B", ROOT / "tests/side_effects.py", code, *planted.values(), cwd=tmp_path)
    ours, *found = json.loads(done.stdout)
    assert ours == []
    assert [change for change, seen in zip(planted, found, strict=True) if change not in seen] == []


def imports_of(module, tree):
    """The full name of all that `tree` imports, in functions too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = module.split(".")[: -node.level] if node.level else []
            source = [*package, node.module] if node.module else package
            yield from (".".join([*source, alias.name]) for alias in node.names)


def forbidden_uses(module, tree):
    """Of JAX's private modules, and of calls that would affect all of a user's program."""
    names = [*imports_of(module, tree)]
    names += [ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
    texts = [node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)]
    names += [text for text in texts if isinstance(text, str) and " " not in text]
    return [name for name in names if re.search(r"\b(_src|clear_caches|config\.update)\b", name)]


def test_no_private_jax_and_no_global_changes(modules):
    found = {(name, use) for name in modules for use in forbidden_uses(name, modules[name])}
    assert found == {("safetrain._install.disk_cache", "jax.config.update")}  # For `--cache`.


@pytest.mark.parametrize(
    "code",
    [
        "import jax._src.core",
        "from jax._src import core",
        "def late():\n    from jax import _src as inside",
        "jax._src.core.Trace",
        "importlib.import_module('jax._src.core')",
        "jax.clear_caches()",
        "from jax import clear_caches as clear",
        "getattr(jax, 'clear_caches')()",
        "jax.config.update('jax_enable_x64', True)",
    ],
)
def test_a_planted_use_is_found_in_code_and_not_in_prose(code):
    assert forbidden_uses("safetrain.lax", ast.parse(code))
    assert not forbidden_uses("safetrain.lax", ast.parse(repr(f"Never write {code}.")))


def part_of(name):
    """Such as `_compile` for `safetrain._compile.jit`, and "" for a name of the package's root."""
    part = [*name.split("."), ""][1]
    is_module = (PACKAGE / part).is_dir() or (PACKAGE / f"{part}.py").exists()
    return part if is_module and part != "__init__" else ""


def check_layers(modules):
    graph, upwards = {}, []
    for module, tree in modules.items():
        part = part_of(module)
        assert part in DEPTHS, f"Give {module} a place in LAYERS."
        for name in imports_of(module, tree):
            package = name.partition(".")[0]
            assert package not in ("benchmarks", "tests", "tools"), f"{module} imports {name}"
            if package == "safetrain" and (imported := part_of(name)) != part:
                graph.setdefault(part, set()).add(imported)
                if DEPTHS[imported] < DEPTHS[part]:
                    upwards.append(f"{module} imports {name}")
    assert upwards == []
    graphlib.TopologicalSorter(graph).prepare()


def test_imports_point_down(modules):
    check_layers(modules)


@pytest.mark.parametrize(
    ("module", "code"),
    [
        ("_jax.jaxprs", "from safetrain._compile.jit import jit"),
        ("_jax.jaxprs", "from .._compile import jit"),
        ("_models.form", "def late():\n    import safetrain._training.fit"),
        ("_install.report", "import safetrain"),
        ("_install.report", "from safetrain import jit"),
        ("_install.report", "from safetrain import optax"),
        ("_optimizers.radam", "from safetrain._training import fit"),  # A cycle.
        ("_bench", "import benchmarks"),
    ],
)
def test_a_planted_import_is_found(module, code):
    allowed = {"safetrain._training.fit": ast.parse("from safetrain import _optimizers, errors")}
    check_layers(allowed)
    with pytest.raises((AssertionError, graphlib.CycleError)):
        check_layers({**allowed, f"safetrain.{module}": ast.parse(code)})


def share_of_any(trees):
    annotations = [
        ast.unparse(annotation)
        for tree in trees
        for node in ast.walk(tree)
        if (annotation := getattr(node, "annotation", None) or getattr(node, "returns", None))
    ]
    return sum(bool(re.search(r"\bAny\b", each)) for each in annotations) / len(annotations)


def test_few_annotations_contain_any(modules):
    planted = "x: 'list[Any]'\ndef f(a: AnyJaxpr, b: int, c) -> typing.Any: ..."
    assert share_of_any([ast.parse(planted)]) == 0.5
    assert share_of_any(modules.values()) < 0.15


def test_every_optax_name_has_its_signature_and_docstring():
    for name, theirs in public(upstream):
        module, _, last = f"safetrain.optax.{name}".rpartition(".")
        ours = getattr(importlib.import_module(module), last)
        if isinstance(theirs, types.ModuleType) or ours is theirs:
            continue
        parameters = [inspect.signature(f).parameters.values() for f in (ours, theirs)]
        mine, expected = ([(p.name, p.kind, p.default) for p in ps] for ps in parameters)
        assert mine == expected, name
        assert "radam" in name or ours.__doc__ == theirs.__doc__, name
    assert optax.radam is safetrain.radam
    assert optax.losses.l2_loss is optax.l2_loss
    with pytest.warns(DeprecationWarning, match="dpsgd"):
        assert optax.dpsgd is optax.contrib.dpsgd


@pytest.mark.full
def test_a_new_optax_name_appears_by_itself():
    code = """
import optax
def newest(rate): return optax.scale(rate)
newest.__module__, optax.contrib.newest = "optax.contrib._new", newest
from safetrain.optax.contrib import newest as ours
assert ours(2.0) == ours(2.0) != newest(2.0)
"""
    python("-c", code)


def test_the_stubs_are_current():
    from tools.stubs import stubs

    names = lambda text: set(re.findall(r"(\w+) as\s+\1\b", text))
    for path, text in stubs():
        assert names(text) <= names(path.read_text()), "run `python -m tools.stubs`"


@pytest.mark.full
def test_optaxs_own_tests_can_be_pointed_at_us():
    output = python("-m", "tools.optax_tests", "transforms__combining_test.py").stdout
    assert re.search(r"\b[1-9]\d* of \d+ tests called safetrain", output), output
