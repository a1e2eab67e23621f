"""Run each argument as code, and print as JSON what each has changed outside safetrain.

`test_package.py` runs this in a fresh interpreter, with `-B` so that Python writes no bytecode.
"""

import contextlib
import gc
import json
import os
import sys

import jax
import jax.extend.core
import optax  # noqa: F401

with contextlib.suppress(Exception):  # Flax cannot import NNX on every JAX.
    import flax.nnx  # noqa: F401

# Flax puts a copy in place of a Linen module's table of fields, whenever the module is subclassed.
FIELDS = "__dataclass_fields__"
written = []


def note_writes(event, args):
    opens_to_write = event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR)
    if opens_to_write or event in ("os.mkdir", "os.rename", "os.link", "os.symlink"):
        written.append(f"file {args[0]}")


def bindings():
    """What each name is bound to, in upstream's modules, their classes and all primitives."""
    owners = [
        (name, module)
        for name, module in list(sys.modules.items())
        if name.partition(".")[0] in ("jax", "optax", "flax")
    ]
    owners += [
        (f"{name}.{key}", value)
        for name, module in owners
        for key, value in vars(module).items()
        if isinstance(value, type) and value.__module__ == name
    ]
    owners += [
        (f"primitive {each.name}", each)
        for each in gc.get_objects()
        if issubclass(type(each), jax.extend.core.Primitive)
    ]
    return [(name, owner, dict(vars(owner))) for name, owner in owners]


def changes_by(code):
    settings, before = dict(jax.config.values), bindings()
    written.clear()
    exec(code, {})
    changes = [f"setting {key}" for key, old in settings.items() if jax.config.values[key] != old]
    for name, owner, old in before:
        new = vars(owner)
        # A new name counts only if it hides a method: importing a submodule adds one too.
        hiding = [key for key in new.keys() - old.keys() if hasattr(type(owner), key)]
        rebound = [key for key in old if key not in new or new[key] is not old[key]]
        changes += [f"{name}.{key}" for key in hiding + rebound if key != FIELDS]
    return changes + written


sys.addaudithook(note_writes)
print(json.dumps([changes_by(code) for code in sys.argv[1:]]))
