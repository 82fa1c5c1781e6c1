"""Runs vLLM's serving benchmark against a server, and `bench latency` on the same workload.

    python -m tests.performance.load_against_bench [--model M] [--request-rate R]

It needs the `vllm` package, but no GPU. The two draw their own arrivals, so keep the rate far below
what the engine can answer. The exit status is 1 if a request failed.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from vllm.benchmarks import serve
from vllm.utils.argparse_utils import FlexibleArgumentParser

from tests.harness import lockstep
from tests.launcher.http.servers import serving
from tests.published import demo_folder


def vllm_bench_serve(*words):
    """What that command does, without the imports of vLLM's own server."""
    parser = FlexibleArgumentParser()
    serve.add_cli_args(parser)
    return serve.main(parser.parse_args(list(map(str, words))))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", help="a folder; the demo model unless given")
    parser.add_argument("--input-len", type=int, default=64)
    parser.add_argument("--output-len", type=int, default=16)
    parser.add_argument("--num-prompts", type=int, default=20)
    parser.add_argument("--request-rate", type=float, default=0.3)
    options = parser.parse_args()
    options.model = options.model or demo_folder()
    load = ["--num-prompts", options.num_prompts, "--request-rate", options.request_rate]
    with serving(options.model) as server:
        lengths = ["--random-input-len", options.input_len]
        lengths += ["--random-output-len", options.output_len]
        flags = ["--dataset-name", "random", "--percentile-metrics", "ttft,tpot,e2el"]
        theirs = vllm_bench_serve("--base-url", server.url, *flags, *lengths, *load)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "figures.json"
        lengths = ["--input-len", options.input_len, "--output-len", options.output_len]
        flags = ["--model", options.model, "--no-floors", "--json", path]
        lockstep("bench", "latency", *flags, *lengths, *load, timeout=3600)
        ours = json.loads(path.read_text())
    print(f"{'':16}{'over HTTP':>12}{'bench':>12}")
    for name in ("median_ttft_ms", "median_tpot_ms", "median_e2el_ms"):
        print(f"{name:16}{theirs[name]:12.2f}{ours[name]:12.2f}")
    return 0 if theirs["completed"] == options.num_prompts else 1


if __name__ == "__main__":
    sys.exit(main())
