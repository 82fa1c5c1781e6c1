"""Projects a token's time on several GPUs from one rank's shard, timed alone on one.

    python -m tests.performance.project_shard MODEL --ranks N [FLAG OF BENCH...]

The shard is a model of its own, with dummy weights and 1/N of the heads, the feed-forward and the
vocabulary: --tp N. Experts are dealt whole, as by --ep N, and a token takes as many routes as the
busiest rank would get. Each collective then adds a latency, and its bytes over the link. The
defaults for those are the H100 node's in NVIDIA's aiconfigurator (systems/h100_sxm.yaml).
"""

import argparse
import json
import random
import shutil
import statistics
import tempfile
from collections import Counter
from pathlib import Path

from tests.harness import lockstep

FAMILIES = ("llama", "qwen2", "qwen3", "qwen3_moe")
EXPERT_COUNTS = ("num_experts", "num_local_experts")


def count_experts(config):
    return next((config[name] for name in EXPERT_COUNTS if name in config), 0)


def busiest_routes(config, ranks, batch):
    """The most routes that any rank gets in a step, on average, if routing is uniform."""
    draw = random.Random(0)
    experts, top_k = range(count_experts(config)), config["num_experts_per_tok"]
    steps = ([e for _ in range(batch) for e in draw.sample(experts, top_k)] for _ in range(200))
    return statistics.mean(max(Counter(e % ranks for e in step).values()) for step in steps)


def shard_of(config, ranks, batch):
    shard = dict(config)
    heads = config["num_attention_heads"]
    shard["head_dim"] = config.get("head_dim") or config["hidden_size"] // heads
    shard["num_key_value_heads"] = config.get("num_key_value_heads", heads)
    cut = ["num_attention_heads", "num_key_value_heads", "intermediate_size", "vocab_size"]
    for name in shard.keys() & [*cut, *EXPERT_COUNTS]:
        shard[name] = -(-shard[name] // ranks)
    if count_experts(config):
        routes = round(busiest_routes(config, ranks, batch) / batch)
        shard["num_experts_per_tok"] = min(max(routes, 1), count_experts(shard))
    return shard


def collectives_of(config, ranks, batch):
    """The bytes that a rank sends in each collective of a step."""
    gather = 2 * batch * config["hidden_size"] * (ranks - 1) / ranks
    layer = [2 * gather, 2 * gather]
    if count_experts(config):
        journey = gather * min(config["num_experts_per_tok"], ranks) / ranks
        layer = [2 * gather, journey, journey, gather]
    logits = 4 * batch * config["vocab_size"] / ranks * (ranks - 1) / ranks
    return [2 * gather, *layer * config["num_hidden_layers"], logits, 0]


def time_shard(model, shard, *flags):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "config.json").write_text(json.dumps(shard))
        for path in model.glob("hf_quant_config.json"):
            shutil.copy(path, folder)
        words = ["--model", folder, "--load-format", "dummy", "--json", folder / "figures"]
        lockstep("bench", "latency", "--no-floors", *words, *flags, timeout=3600)
        return json.loads((folder / "figures").read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("model", type=Path, help="a folder with a config.json")
    parser.add_argument("--ranks", type=int, required=True)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 64, 256])
    parser.add_argument("--link-us", type=float, default=10)
    parser.add_argument("--link-gb-per-second", type=float, default=450)
    options, flags = parser.parse_known_args()
    config = json.loads((options.model / "config.json").read_text())
    if config["model_type"] not in FAMILIES or options.ranks < 2:
        parser.error(f"it cuts {', '.join(FAMILIES)} among two ranks or more")

    print(f"# A PROJECTION for {options.ranks} ranks: only the shard's time is measured")
    print(f"# links: {options.link_us:g} us a collective, {options.link_gb_per_second:g} GB/s")
    print("sequences  shard ms  collectives  links ms  projected ms  projected tokens/s")
    for batch in options.batch_sizes:
        shard = shard_of(config, options.ranks, batch)
        figures = time_shard(options.model, shard, *flags, "--batch-size", batch)
        sent = collectives_of(config, options.ranks, batch)
        links = len(sent) * options.link_us / 1e3 + sum(sent) / options.link_gb_per_second / 1e6
        alone = figures["output_token_ms"]
        times = f"{alone:10.3f}{len(sent):13}{links:10.3f}{alone + links:14.3f}"
        print(f"{batch:9}{times}{1e3 * batch / (alone + links):20,.0f}", flush=True)
    print(f"# the shard ran on {figures['device']}, at commit {figures['commit']}")


if __name__ == "__main__":
    main()
