"""GPT-2 in NNX, with LoRA on its attention and a KV cache. `lora_gpt2.py` trains it."""

import json
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from safetensors.flax import load_file

import safetrain


class Block(nnx.Module):
    """Its layers have the names that they have in the published weights."""

    def __init__(self, width: int, heads: int, rngs: nnx.Rngs) -> None:
        self.heads = heads
        self.ln_1, self.ln_2 = (nnx.LayerNorm(width, epsilon=1e-5, rngs=rngs) for _ in range(2))
        self.attn = nnx.Dict(
            c_attn=nnx.LoRALinear(width, 3 * width, lora_rank=8, rngs=rngs),
            c_proj=nnx.LoRALinear(width, width, lora_rank=8, rngs=rngs),
        )
        self.mlp = nnx.Dict(
            c_fc=nnx.Linear(width, 4 * width, rngs=rngs),
            c_proj=nnx.Linear(4 * width, width, rngs=rngs),
        )
        self.cache: Any = nnx.data(None)

    def __call__(self, x: jax.Array, positions: jax.Array) -> jax.Array:
        qkv = self.attn["c_attn"](self.ln_1(x)).reshape(*x.shape[:2], 3, self.heads, -1)
        query, seen = qkv[:, :, 0], qkv[:, :, 1:]
        if self.cache is not None:
            seen = self.cache[...] = self.cache[...].at[:, positions].set(seen)
        mask = jnp.arange(seen.shape[1]) <= positions[:, None]
        y = jax.nn.dot_product_attention(query, seen[:, :, 0], seen[:, :, 1], mask=mask)
        x += self.attn["c_proj"](y.reshape(x.shape))
        return x + self.mlp["c_proj"](nnx.gelu(self.mlp["c_fc"](self.ln_2(x))))


class GPT2(nnx.Module):
    def __init__(self, config: dict[str, Any], rngs: nnx.Rngs) -> None:
        width, heads = config["n_embd"], config["n_head"]
        self.wte = nnx.Embed(config["vocab_size"], width, rngs=rngs)
        self.wpe = nnx.Embed(config["n_positions"], width, rngs=rngs)
        self.h = safetrain.nnx.Repeat(
            lambda rngs: Block(width, heads, rngs), config["n_layer"], rngs=rngs
        )
        self.ln_f = nnx.LayerNorm(width, epsilon=1e-5, rngs=rngs)
        self.position: Any = nnx.data(None)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        """The logits of each next token. With a cache, `tokens` follow those of earlier calls."""
        positions = jnp.arange(tokens.shape[1])
        if self.position is not None:
            positions += self.position[...]
            self.position[...] += tokens.shape[1]
        x = self.h(self.wte(tokens) + self.wpe(positions), positions)
        return self.wte.attend(self.ln_f(x))

    def init_cache(self, length: int) -> None:
        """Make room for the keys and values of one sequence, in every layer."""
        block: Any = self.h.block
        layers, width = block.ln_1.scale.shape
        block.cache = nnx.Cache(
            jnp.zeros((layers, 1, length, 2, block.heads, width // block.heads))
        )
        self.position = nnx.Cache(jnp.int32(0))


def untrained(folder: Path) -> GPT2:
    return GPT2(json.loads((folder / "config.json").read_text()), nnx.Rngs(0))


def pretrained(folder: Path) -> GPT2:
    """From a folder in the Hugging Face layout. The adapters start as no change."""
    model, stored = untrained(folder), load_file(folder / "model.safetensors")
    stored = {name.removeprefix("transformer."): array for name, array in stored.items()}
    for path, variable in nnx.to_flat_state(nnx.state(model, nnx.Not(nnx.LoRAParam))):
        *layer, leaf = map(str, path)
        kind = "bias" if leaf == "bias" else "weight"
        if layer[0] == "h":  # `Repeat` stacks the layers on a leading axis.
            names = [".".join(["h", str(i), *layer[2:], kind]) for i in range(len(variable[...]))]
            variable.set_value(jnp.stack([stored.pop(name) for name in names]))
        else:
            variable.set_value(stored.pop(f"{layer[0]}.{kind}"))
    return model
