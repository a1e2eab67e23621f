"""Glow (Kingma and Dhariwal, 2018) on patches of scikit-learn's two sample photographs."""

import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.spec import Workload, safetrain
from benchmarks.workloads.loops import carrying, first_state, sgd_step

VARIANTS = {
    "common": "unrolled, jitted and donated",
    "well": "nn.scan, jitted and donated",
    "safetrain": "safetrain.Repeat",
    "safetrain_remat": "safetrain.Repeat(remat=True)",
}
LEVELS = 3


def patches(count: int) -> np.ndarray:
    """32x32x3 patches, dequantised to [-0.5, 0.5)."""
    from sklearn.datasets import load_sample_images

    images, rng = load_sample_images().images, np.random.default_rng(0)
    corners = rng.integers(0, np.array(images[0].shape[:2]) - 32, (count, 2))
    pixels = np.stack([images[i % 2][r : r + 32, c : c + 32] for i, (r, c) in enumerate(corners)])
    return ((pixels + rng.uniform(size=pixels.shape)) / 256 - 0.5).astype(np.float32)


class FlowStep(nn.Module):
    """Actnorm, an invertible 1x1 convolution in LU form, and an affine coupling."""

    width: int

    @nn.compact
    def __call__(self, carry: Any, backwards: bool = False) -> Any:
        x, logdet = carry
        channels, pixels = x.shape[-1], x.shape[1] * x.shape[2]
        shift = self.param("shift", lambda key: -x.mean((0, 1, 2)))
        log_scale = self.param("log_scale", lambda key: -jnp.log(x.std((0, 1, 2)) + 1e-6))
        lu = self.param("lu", nn.initializers.normal(0.01), (channels, channels))
        upper = jnp.triu(lu, 1) + jnp.diag(jnp.exp(jnp.diag(lu)))
        mixing = ((jnp.tril(lu, -1) + jnp.eye(channels)) @ upper)[:, ::-1]
        if not backwards:
            x = jnp.matmul((x + shift) * jnp.exp(log_scale), mixing, precision="highest")
        kept, moved = jnp.split(x, 2, -1)
        h = nn.relu(nn.Conv(self.width, (3, 3))(kept))
        h = nn.relu(nn.Conv(self.width, (1, 1))(h))
        h = nn.Conv(channels, (3, 3), kernel_init=nn.initializers.zeros)(h)
        offset, raw = jnp.split(h, 2, -1)
        log_gain = 0.5 * jnp.tanh(raw)
        change = pixels * (log_scale.sum() + jnp.trace(lu)) + log_gain.sum((1, 2, 3))
        if not backwards:
            return jnp.concatenate(
                [kept, (moved + offset) * jnp.exp(log_gain)], -1
            ), logdet + change
        x = jnp.concatenate([kept, moved * jnp.exp(-log_gain) - offset], -1)
        x = jnp.matmul(x, jnp.linalg.inv(mixing), precision="highest")
        return x * jnp.exp(-log_scale) - shift, logdet - change

    def inverse(self, carry: Any) -> Any:
        return self(carry, backwards=True)


class Level(nn.Module):
    """Upstream's two ways to stack steps."""

    width: int
    depth: int
    scanned: bool

    @nn.compact
    def __call__(self, carry: Any) -> Any:
        if self.scanned:
            scan = nn.scan(
                lambda step, carry: (step(carry), None),
                variable_axes={"params": 0},
                split_rngs={"params": True},
                length=self.depth,
            )
            return scan(FlowStep(self.width, name="block"), carry)[0]
        for i in range(self.depth):
            carry = FlowStep(self.width, name=f"layers_{i}")(carry)
        return carry


class Glow(nn.Module):
    """Each level squeezes, runs its steps, and lets half of the channels exit."""

    levels: tuple[nn.Module, ...]

    def __call__(self, x: jax.Array) -> tuple[list[jax.Array], jax.Array]:
        exits, logdet = [], jnp.zeros(len(x))
        for i, level in enumerate(self.levels):
            n, h, w, c = x.shape
            x = x.reshape(n, h // 2, 2, w // 2, 2, c).swapaxes(2, 3).reshape(n, h // 2, w // 2, -1)
            x, logdet = level((x, logdet))
            if i < len(self.levels) - 1:
                x, z = jnp.split(x, 2, -1)
                exits.append(z)
        return [*exits, x], logdet

    def inverse(self, latents: list[jax.Array]) -> jax.Array:
        x = latents[-1]
        for i, level in reversed(list(enumerate(self.levels))):
            x = x if i == len(self.levels) - 1 else jnp.concatenate([x, latents[i]], -1)
            x, _ = level.inverse((x, jnp.zeros(len(x))))
            n, h, w, c = x.shape
            x = x.reshape(n, h, w, 2, 2, c // 4).swapaxes(2, 3).reshape(n, 2 * h, 2 * w, -1)
        return x


def _model(variant: str, width: int, depth: int) -> Glow:
    def level() -> nn.Module:
        if variant.startswith("safetrain"):
            return safetrain.Repeat(FlowStep(width), depth, remat=variant.endswith("remat"))
        return Level(width, depth, variant == "well")

    return Glow(tuple(level() for _ in range(LEVELS)))


def training(variant: str, width: int, depth: int, batch: int, steps: int) -> Workload:
    """Adam on the bits per dimension, from the same initial weights in every variant."""
    # Adam moves every weight at once, so a fixed rate makes a wide or deep flow diverge.
    rate = 1e-4 * min(1, 1024 / (width * depth))
    model, tx = _model(variant, width, depth), optax.adam(rate)
    batches = patches(8 * batch).reshape(8, batch, 32, 32, 3)
    init = jax.jit(_model("well", width, depth).init)
    levels = jax.device_get(init(jax.random.key(0), batches[0]))["params"]
    if variant == "common":
        levels = {
            name: {
                f"layers_{i}": jax.tree.map(lambda x, i=i: x[i], v["block"]) for i in range(depth)
            }
            for name, v in levels.items()
        }

    def bits_per_dimension(params: Any, x: jax.Array) -> jax.Array:
        result: Any = model.apply({"params": params}, x)
        latents, logdet = result
        log_prior = sum(jax.scipy.stats.norm.logpdf(z).sum((1, 2, 3)) for z in latents)
        return 8 - (log_prior + logdet).mean() / (x[0].size * math.log(2))

    state = first_state(jax.device_put(levels), tx)
    compiled: list[Any] = []
    losses: list[float] = []
    last: list[Any] = []

    def compile_step() -> None:
        jitted = jax.jit(sgd_step(bits_per_dimension, tx), donate_argnums=0)
        compiled.append(jitted.lower(state, batches[0]).compile())

    def step(state: Any, i: int) -> Any:
        last[:] = state = compiled[0](state, batches[i % len(batches)])
        if i % len(batches) == 0:
            losses.append(float(state[2]))
        return state

    def extras() -> dict[str, Any]:
        found = {
            "Temporaries bytes": compiled[0].memory_analysis().temp_size_in_bytes,
            "Parameters bytes": sum(x.nbytes for x in jax.tree.leaves(levels)),
        }
        if losses[1:]:
            found |= {"Bits/dim, first": losses[0], "Bits/dim, last": losses[-1]}
            if variant.startswith("safetrain"):
                there_and_back = nn.apply(lambda glow, x: glow.inverse(glow(x)[0]), model)
                x = jax.jit(there_and_back)({"params": last[0]}, batches[0])
                found["Inverse's error"] = float(abs(x - batches[0]).max())
        return found

    return Workload(
        carrying(step, state), steps, lambda state: state[2], compile=compile_step, extras=extras
    )
