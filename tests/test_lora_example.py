"""`examples/lora_gpt2.py`, on a tiny random model in the published layout."""

import json
import runpy
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

import safetrain
from tests.probes import ROOT

WIDTH, LAYERS = 16, 2
WORDS = ["?", "A", "class", "definition", "the", "a", "is", "of", "to", "in", "and", "."]


def publish(folder):
    config = {"n_embd": WIDTH, "n_head": 2, "n_layer": LAYERS, "n_positions": 64}
    (folder / "config.json").write_text(json.dumps({**config, "vocab_size": len(WORDS)}))
    vocabulary = {word: i for i, word in enumerate(WORDS)}
    model = {"type": "WordLevel", "vocab": vocabulary, "unk_token": "?"}
    tokenizer = {"version": "1.0", "model": model, "pre_tokenizer": {"type": "Whitespace"}}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    sizes = {"attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
    block = {"ln_1": (1,), "ln_2": (1,), **sizes}
    layers = {f"h.{i}.{name}": size for i in range(LAYERS) for name, size in block.items()}
    shapes = {"wte.weight": (len(WORDS), WIDTH), "wpe.weight": (64, WIDTH)}
    for name, size in {"ln_f": (1,), **layers}.items():
        shapes[f"{name}.weight"] = [WIDTH * n for n in size]
        shapes[f"{name}.bias"] = WIDTH * size[-1]
    normal = np.random.default_rng(0).normal
    arrays = {f"transformer.{name}": normal(0, 0.5, s).astype("f") for name, s in shapes.items()}
    save_file(arrays, folder / "model.safetensors")


@pytest.mark.full
def test_it_learns_resumes_and_generates_as_it_would_without_a_cache(tmp_path, monkeypatch, caplog):
    publish(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr(sys, "argv", ["lora_gpt2.py", "--model", str(tmp_path)])
    done = runpy.run_path(str(ROOT / "examples" / "lora_gpt2.py"))
    assert "after step 20" in caplog.text
    losses, tokens = done["history"]["val_loss"], np.array([done["generated"]])
    assert len(losses) == 4 and losses[-1] < losses[0]

    whole = safetrain.load_checkpoint("lora-run", done["form"]).params(tokens)
    assert whole[0, 2:-1].argmax(-1).tolist() == tokens[0, 3:].tolist()
    with safetrain.inference(done["model"]) as predict:
        parts = [predict(part) for part in np.split(tokens, 9, axis=1)]
    np.testing.assert_allclose(np.concatenate(parts, 1), whole, atol=1e-4)
