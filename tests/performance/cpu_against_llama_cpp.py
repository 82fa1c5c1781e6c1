"""Times the demo model in lockstep and in llama.cpp, on the same cores.

    python -m tests.performance.cpu_against_llama_cpp /usr/bin

It needs llama.cpp's programs (`llama.cpp-tools` in Debian 14), and the `gguf` package, with which
it writes the same weights for them. It checks that the two engines then continue a prompt alike.
Each is timed by its own benchmark; only lockstep's includes sampling.
"""

import argparse
import json
import os
import platform
import statistics
import sys
import tempfile
from pathlib import Path

import gguf
import numpy
from safetensors.torch import load_file

from tests.harness import execute, lockstep, run_batch
from tests.published import demo_folder

PROMPT = "The capital of France is"
CHECKED_TOKENS = 4
REPEATS = 3  # as `bench latency` makes


def describe(writer, config):
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_eos_token_id(config["eos_token_id"])


def add_tokenizer(writer, bpe):
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(bpe["vocab"], key=bpe["vocab"].get))
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in bpe["merges"]])
    writer.add_add_bos_token(False)


def write_gguf(model, path, kind):
    config = json.loads((model / "config.json").read_text())
    head_dim = config["hidden_size"] // config["num_attention_heads"]
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    writer = gguf.GGUFWriter(path, "llama")
    describe(writer, config)
    add_tokenizer(writer, json.loads((model / "tokenizer.json").read_text())["model"])
    for name, tensor in load_file(model / "model.safetensors").items():
        values = tensor.float().numpy()
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, and not halves
            halves = values.reshape(-1, 2, head_dim // 2, values.shape[1])
            values = numpy.ascontiguousarray(halves.swapaxes(1, 2)).reshape(values.shape)
        stored = gguf.GGMLQuantizationType[kind if values.ndim == 2 else "F32"]
        title = names.get_name(name, try_suffixes=[".weight"])
        writer.add_tensor(title, gguf.quantize(values, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def time_lockstep(folder, model, batch, options):
    """The seconds for the prompts, and for each later token of all sequences."""
    flags = ["--input-len", options.input_len, "--output-len", options.output_len, "--no-floors"]
    flags += ["--batch-size", batch, "--max-num-batched-tokens", batch * options.input_len]
    flags += ["--device", "cpu", "--json", folder / "figures.json"]
    env = {"OMP_NUM_THREADS": str(options.threads)}
    lockstep("bench", "latency", "--model", model, *flags, env=env, timeout=3600)
    figures = json.loads((folder / "figures.json").read_text())
    return figures["first_token_ms"] / 1e3, figures["output_token_ms"] / 1e3


def continue_with_llama(path, options):
    flags = ["-n", CHECKED_TOKENS, "--temp", 0, "-no-cnv", "-p", PROMPT]
    run = execute(options.bin / "llama-completion", "-m", path, *flags)
    if platform.machine() == "x86_64" and "AVX2 = 1" not in run.stderr:
        sys.exit("this llama.cpp runs without AVX2, so it is many times slower than it can be")
    return run.stdout.strip()


def time_llama(path, batch, options):
    flags = ["-npp", options.input_len, "-ntg", options.output_len, "-t", options.threads]
    flags += ["-npl", ",".join([str(batch)] * REPEATS), "--output-format", "jsonl"]
    flags += ["-c", batch * (options.input_len + options.output_len)]
    lines = execute(options.bin / "llama-batched-bench", "-m", path, *flags, timeout=3600).stdout
    runs = [json.loads(line) for line in lines.splitlines() if line.startswith("{")]
    prompts, tokens = (statistics.median(run[key] for run in runs) for key in ("t_pp", "t_tg"))
    return prompts, tokens / options.output_len


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("bin", type=Path, help="the folder of llama.cpp's programs")
    parser.add_argument("--input-len", type=int, default=64)
    parser.add_argument("--output-len", type=int, default=32)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--formats", nargs="+", default=["BF16", "F16", "Q8_0"])
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    options = parser.parse_args()
    model = demo_folder()

    def report(name, batch, prompts, token):
        rates = f"{batch * options.input_len / prompts:17.1f}{batch / token:17.1f}"
        print(f"{name:16}{batch:10}{rates}{os.getloadavg()[0]:6.1f}", flush=True)

    print(f"{'engine':16} sequences  prompt tokens/s  output tokens/s  load")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        request = {"prompt": PROMPT, "max_tokens": CHECKED_TOKENS, "temperature": 0, "echo": True}
        [result], _ = run_batch(folder, model, [request], "--device", "cpu")
        for batch in options.batch_sizes:
            report("lockstep BF16", batch, *time_lockstep(folder, model, batch, options))
        for kind in options.formats:
            path = folder / "model.gguf"
            write_gguf(model, path, kind)
            text = continue_with_llama(path, options)
            assert text == result["response"]["body"]["choices"][0]["text"].strip(), text
            for batch in options.batch_sizes:
                report(f"llama.cpp {kind}", batch, *time_llama(path, batch, options))


if __name__ == "__main__":
    main()
