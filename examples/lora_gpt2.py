"""Fine-tune DistilGPT2 with LoRA on Python's reference manual, resume, load and generate.

It needs `pip install ".[examples]"`, and downloads 340 MB. The model is by Hugging Face, under
Apache-2.0. The text comes with Python.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import gpt2
import jax
import numpy as np
from flax import nnx
from huggingface_hub import hf_hub_download
from tokenizers import CompiledTokenizer, Tokenizer

import safetrain
from safetrain import optax

LENGTH, PROMPT = 48, "A class definition"


def paragraphs(tokenizer: CompiledTokenizer) -> dict[str, np.ndarray]:
    """One padded row for each paragraph. `mask` marks the tokens that are to be predicted."""
    texts = {" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n")}
    rows = [tokenizer.encode(text).ids[:LENGTH] for text in sorted(texts) if text.endswith(".")]
    tokens = np.array([row + [-1] * (LENGTH - len(row)) for row in rows if len(row) > 1])
    tokens = np.random.default_rng(0).permutation(tokens)
    return {"tokens": tokens.clip(0), "mask": tokens[:, 1:] >= 0}


def loss_fn(model: gpt2.GPT2, batch: Any) -> jax.Array:
    tokens = batch["tokens"]
    losses = optax.softmax_cross_entropy_with_integer_labels(model(tokens[:, :-1]), tokens[:, 1:])
    return losses.mean(where=batch["mask"])


def train(model: gpt2.GPT2, data: dict[str, np.ndarray], steps: int, directory: str) -> Any:
    return safetrain.fit(
        loss_fn,
        model,
        optax.adamw(1e-3),
        {name: rows[16:] for name, rows in data.items()},
        batch_size=4,
        accumulate=2,
        steps=steps,
        eval_every=10,
        wrt=nnx.LoRAParam,
        weight_fn=lambda batch: batch["mask"].sum(),
        validation_data={name: rows[:16] for name, rows in data.items()},
        on_step=lambda step, metrics: print(f"step {step}: loss {metrics['loss']:.3f}"),
        checkpoint_dir=directory,
    )


def generate(predict: safetrain.Predictor, prompt: list[int], count: int) -> list[int]:
    """Greedily. After the prompt, each call is given one token, and the predictor has the rest."""
    predict.reset()
    tokens, new = list(prompt), prompt
    for _ in range(count):
        new = [int(predict(np.array([new]))[0, -1].argmax())]
        tokens += new
    return tokens


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder"
)
parser.add_argument("--checkpoints", default="lora-run", help="where to save, and resume from")
parser.add_argument("--steps", type=int, default=40)
options = parser.parse_args()

folder = Path(options.model)
if not folder.is_dir():
    for file in ("config.json", "tokenizer.json", "model.safetensors"):
        folder = Path(hf_hub_download(options.model, file)).parent
tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
base, data = gpt2.pretrained(folder), paragraphs(tokenizer)

if not Path(options.checkpoints).exists():
    train(base, data, options.steps // 2, options.checkpoints)  # As if it had been stopped halfway.
history = train(base, data, options.steps, options.checkpoints).history
print("validation loss:", *(f"{value:.3f}" for value in history["val_loss"]))
del base

# This part could be another program: it needs neither the data nor the published weights.
form = nnx.eval_shape(lambda: gpt2.untrained(folder))
model = safetrain.load_checkpoint(options.checkpoints, form).params
model.init_cache(LENGTH)
with safetrain.inference(model) as predict:
    generated = generate(predict, tokenizer.encode(PROMPT).ids, 24)
print(tokenizer.decode(generated))
