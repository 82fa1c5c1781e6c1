"""Times one saturated batch of text through `run`, and then with each feature that may slow it.

    python -m tests.performance.saturated MODEL [--features NAME...] [FLAG OF RUN...]

MODEL needs only its config.json, of a dense model if there are adapters. The tokenizer is trained
on the spot to the model's vocabulary, on Python's own library. Every request has distinct text and
as many output tokens. The exit status is 1 if a feature keeps less of the rate than it should.
"""

import argparse
import json
import random
import shutil
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, pre_tokenizers, trainers

from tests.harness import BUILD, MINIATURES, run_batch
from tests.launcher.grammar.schemas import STRING, strict, typed
from tests.launcher.http.servers import serving, wire
from tests.miniatures.adapters import write_adapter
from tests.performance.rank_zero_alone import send_all

ADAPTERS = RANK = 16
GOALS = {"http": 0.9, "schema": 0.9, "adapters": 0.85, "deterministic": 0.8}
ENTITY = strict(name=typed("string", maxLength=40), kind={"enum": ["person", "place", "thing"]})
# It asks for more than an answer has room for, so that none ends early.
SCHEMA = strict(entities=typed("array", items=ENTITY, minItems=64), summary=STRING)


def train_tokenizer(size):
    """The Llama miniature's, with other merges."""
    tokenizer = Tokenizer.from_file(str(MINIATURES / "llama" / "tokenizer.json"))
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=list(tokenizer.get_added_tokens_decoder().values()),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    files = sorted(Path(sysconfig.get_path("stdlib")).rglob("*.py"))
    files += sorted(Path(sysconfig.get_path("purelib")).glob("numpy/**/*.py"))
    tokenizer.train_from_iterator((path.read_text("utf-8", "ignore") for path in files), trainer)
    return tokenizer


def write_model(folder, config):
    """Gives the tokenizer, which is kept for the next run."""
    kept = BUILD / f"tokenizer-{config['vocab_size']}.json"
    if not kept.exists():
        train_tokenizer(config["vocab_size"]).save(str(kept), pretty=False)
    shutil.copy(kept, folder / "tokenizer.json")
    shutil.copy(MINIATURES / "llama" / "tokenizer_config.json", folder)
    (folder / "config.json").write_text(json.dumps(config | {"eos_token_id": None}))
    return Tokenizer.from_file(str(kept))


def write_adapters(folder, config):
    """On all seven projections. They have the same values, but each its own memory."""
    hidden, width = config["hidden_size"], config["intermediate_size"]
    head = config.get("head_dim", hidden // config["num_attention_heads"])
    queries, keys = (head * config[f"num_{kind}_heads"] for kind in ("attention", "key_value"))
    attention = {"q": (queries, hidden), "k": (keys, hidden), "v": (keys, hidden)}
    shapes = {f"self_attn.{name}": shape for name, shape in attention.items()}
    shapes |= {"self_attn.o": (hidden, queries), "mlp.down": (hidden, width)}
    shapes |= {"mlp.gate": (width, hidden), "mlp.up": (width, hidden)}
    draw, tensors = np.random.default_rng(0), {}
    for name, (rows, columns) in shapes.items():
        for letter, shape in (("A", (RANK, columns)), ("B", (rows, RANK))):
            values = (0.01 * draw.standard_normal(shape)).astype(np.float16)
            for layer in range(config["num_hidden_layers"]):
                module = f"base_model.model.model.layers.{layer}.{name}_proj"
                tensors[f"{module}.lora_{letter}.weight"] = values
    targets = [f"{name.split('.')[1]}_proj" for name in shapes]
    settings = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": targets}
    path = write_adapter(folder / "adapter", settings, tensors)
    return [f"adapter-{index}={path}" for index in range(ADAPTERS)]


def make_bodies(tokenizer, count, input_len, output_len):
    words = (MINIATURES / "corpus.txt").read_text().split()
    draw = random.Random(0)
    texts = [" ".join(draw.choices(words, k=input_len)) for _ in range(count)]
    cut = [encoding.ids[:input_len] for encoding in tokenizer.encode_batch(texts)]
    fields = {"max_tokens": output_len, "ignore_eos": True, "temperature": 1}
    return [{"prompt": text, **fields} for text in tokenizer.decode_batch(cut)]


def batch_rate(folder, bodies, flags):
    _, manifest = run_batch(folder, folder, bodies, *flags, timeout=3600)
    tokens, timings = manifest["tokens"], manifest["timings"]
    assert tokens["generated"] == sum(body["max_tokens"] for body in bodies)
    busy, idle = (timings[f"device_{state}_seconds"] for state in ("busy", "idle"))
    return tokens["generated"] / timings["run_seconds"], f"device idle {idle / (busy + idle):.2%}"


def http_rate(folder, bodies, flags):
    streams = [body | {"stream": True} for body in bodies]
    requests = [wire("/v1/completions", body, "Connection: close") for body in streams]
    tokens = sum(body["max_tokens"] for body in bodies)
    with serving(folder, *flags) as server:
        start = time.perf_counter()
        send_all(server, requests)
        seconds = time.perf_counter() - start
        server.wait_for(generated_tokens_total=tokens)
    return tokens / seconds, "streamed"


def feature_rate(feature, folder, config, bodies, flags):
    if feature == "http":
        return http_rate(folder, bodies, flags)
    if feature == "schema":
        fields = {"structured_outputs": {"json": SCHEMA}, "ignore_eos": False}
        return batch_rate(folder, [body | fields for body in bodies], flags)
    if feature == "adapters":
        named = [body | {"model": f"adapter-{i % ADAPTERS}"} for i, body in enumerate(bodies)]
        modules = write_adapters(folder, config)
        return batch_rate(folder, named, ["--lora-modules", *modules, *flags])
    return batch_rate(folder, bodies, [*flags, "--deterministic"])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("model", type=Path)
    parser.add_argument("--features", nargs="*", choices=GOALS, default=list(GOALS))
    parser.add_argument("--num-prompts", type=int, default=2048)
    parser.add_argument("--input-len", type=int, default=128)
    parser.add_argument("--output-len", type=int, default=128)
    options, flags = parser.parse_known_args()
    flags = ["--load-format", "dummy", *flags]
    config = json.loads((options.model / "config.json").read_text())
    good = True
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tokenizer = write_model(folder, config)
        print(f"{tokenizer.get_vocab_size():,} tokens in the tokenizer")
        bodies = make_bodies(tokenizer, options.num_prompts, options.input_len, options.output_len)
        plain, note = batch_rate(folder, bodies, flags)
        print(f"{'plain':14}{plain:10,.0f} output tokens/s{'':8}  {note}", flush=True)
        for feature in options.features:
            rate, note = feature_rate(feature, folder, config, bodies, flags)
            print(
                f"{feature:14}{rate:10,.0f} output tokens/s{rate / plain:8.1%}  {note}", flush=True
            )
            good &= rate >= GOALS[feature] * plain
    return 0 if good else 1


if __name__ == "__main__":
    sys.exit(main())
