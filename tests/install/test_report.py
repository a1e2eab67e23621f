import re

import pytest

from tests.probes import python

SCRIPT = """\
import jax, jax.numpy as jnp, numpy as np, optax
compiles = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, *_, **__: event.endswith("backend_compile_duration") and compiles.append(1))
x = np.ones(3, "f")
total = jax.jit(lambda batch: batch.sum())
first = jax.jit(lambda x, count: x[:count], static_argnums=1)
same = lambda c, x: (c + x, c)
weights = jax.tree.map(jnp.zeros_like, [np.ones(n, "f") for n in range(1, 8)])
optimizers = optax.radam(0.1), optax.apply_if_finite(optax.sgd(0.1), 1)
states = [tx.init(weights[0]) for tx in optimizers]
for n in range(1, 9):
    jax.jit(lambda x: x + 1)(x)
    jax.lax.scan(lambda c, x: (c * x, c), 0.0, x)
    jax.lax.scan(same, 0.0, x)
    states = [tx.update(weights[0], state)[1] for tx, state in zip(optimizers, states)]
    total(np.ones(n, "f"))  # shapes
    first(np.ones(9, "f"), n)  # static
    jnp.exp(np.ones(n, "f"))  # un-jitted
    jax.vmap(lambda x: jax.lax.scan(lambda c, _: (c * x, c), x, length=2))(x)  # vmap
print(len(compiles))
"""


@pytest.mark.full
def test_it_counts_what_was_saved_and_names_the_lines_that_remain(tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    done, plain = python("-m", "safetrain", "--report", script), python(script)
    saved, made = map(int, re.search(r"about (\d+) compiles, and (\d+)", done.stderr).groups())
    assert made == int(done.stdout) and 4 * 7 - 1 <= saved <= 4 * 7 < int(plain.stdout) - made
    entries = re.findall(r"train.py:\d+: 8 compiles.*\n.*# (.*)\n((?:    .*\n)+)", done.stderr)
    remedies = {line: " ".join(text.split()) for line, text in entries}
    assert done.stderr.count("train.py:") == len(remedies) == 4, done.stderr
    assert "`batch` keeps changing" in remedies["shapes"] and "pad_to_bucket" in remedies["shapes"]
    assert "`count` keeps changing" in remedies["static"] and "static" in remedies["static"]
    assert "pad_to_bucket" in remedies["un-jitted"] and "`jax.jit`" in remedies["vmap"]


@pytest.mark.full
def test_it_is_printed_however_the_program_ends():
    done = python("-m", "safetrain", "--report", "-c", "raise SystemExit(4)", check=False)
    assert done.returncode == 4 and "No line compiles again and again." in done.stderr
