"""Times what rank 0 does around the model: from a file of chats to a file of text, and over HTTP.

    python -m tests.performance.rank_zero_alone

The program is lockstep with ops that do nothing and a sampler that draws at random. Requests are
templated and tokenized as the demo model's, scheduled, staged, detokenized, checked for stop
strings and written. Beside the rate is the rate for each second of CPU time, of all threads
together, which other work on the machine changes less. The exit status is 1 if the batch is under
250,000 tokens/s by both.
"""

import argparse
import json
import os
import random
import selectors
import sys
import tempfile
import time
from pathlib import Path

from tests.harness import MINIATURES, driver, execute, read_lines, write_lines
from tests.launcher.http.servers import cpu_seconds, serving, wire
from tests.published import demo_folder

WANTED = 250_000
SEQUENCES = 1024
FLAGS = ["--load-format", "dummy", "--max-num-seqs", SEQUENCES, "--max-num-batched-tokens", 8192]
FLAGS += ["--kv-cache-tokens", "1M"]


def write_model(folder, tokenizer):
    vocabulary = json.loads((tokenizer / "config.json").read_text())["vocab_size"]
    config = json.loads((MINIATURES / "llama" / "config.json").read_text())
    config |= {"vocab_size": vocabulary, "num_hidden_layers": 1, "max_position_embeddings": 8192}
    (folder / "config.json").write_text(json.dumps(config))
    return folder / "config.json"


def make_bodies(count, tokens):
    words = (MINIATURES / "corpus.txt").read_text().split()
    draw = random.Random(0)
    fields = {"max_tokens": tokens, "ignore_eos": True, "stop": ["Question:\n\n\n"]}
    texts = (" ".join(draw.choices(words, k=60)) for _ in range(count))
    return [{"messages": [{"role": "user", "content": text}], **fields} for text in texts]


def report(name, tokens, seconds, busy):
    print(f"{name:14}{tokens / seconds:12,.0f} tokens/s{tokens / busy:12,.0f} a CPU second")
    return tokens / min(seconds, busy)


def time_batch(folder, model, flags, bodies):
    source, target = write_lines(folder / "in.jsonl", bodies), folder / "out.jsonl"
    start, before = time.perf_counter(), sum(os.times()[2:4])
    execute(driver("no_model"), "run", "--model", model, "-i", source, "-o", target, *flags)
    seconds, busy = time.perf_counter() - start, sum(os.times()[2:4]) - before
    usages = [line["response"]["body"]["usage"] for line in read_lines(target)]
    prompts, tokens = (
        sum(u[f"{kind}_tokens"] for u in usages) for kind in ("prompt", "completion")
    )
    print(f"{len(usages):,} chats, {prompts:,} tokens in and {tokens:,} out")
    return report("batch", tokens, seconds, busy)


def send_all(server, requests):
    """Keeps two steps' worth open. It only reads the answers, to leave the cores to the server."""
    with selectors.DefaultSelector() as clients:
        while requests or clients.get_map():
            while requests and len(clients.get_map()) < 2 * SEQUENCES:
                client = server.socket()
                client.sendall(requests.pop())
                clients.register(client, selectors.EVENT_READ)
            for key, _ in clients.select():
                if not key.fileobj.recv(1 << 18):
                    clients.unregister(key.fileobj).fileobj.close()


def time_http(server, name, bodies):
    requests = [wire("/v1/chat/completions", body, "Connection: close") for body in bodies]
    tokens = server.metrics()["generated_tokens_total"] + sum(b["max_tokens"] for b in bodies)
    start, before = time.perf_counter(), cpu_seconds(server.process.pid)
    send_all(server, requests)
    seconds, busy = time.perf_counter() - start, cpu_seconds(server.process.pid) - before
    server.wait_for(generated_tokens_total=tokens)
    report(name, sum(body["max_tokens"] for body in bodies), seconds, busy)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--requests", type=int, default=20_000)
    parser.add_argument("--output-len", type=int, default=128)
    parser.add_argument("--tokenizer", type=Path, help="a model's folder")
    options = parser.parse_args()
    options.tokenizer = options.tokenizer or demo_folder()
    bodies = make_bodies(options.requests, options.output_len)
    flags = [*FLAGS, "--tokenizer", options.tokenizer]
    with tempfile.TemporaryDirectory() as name:
        model = write_model(Path(name), options.tokenizer)
        rate = time_batch(Path(name), model, flags, bodies)
        with serving(model, *flags, program=driver("no_model")) as server:
            time_http(server, "HTTP", bodies)
            time_http(server, "HTTP, streamed", [{**body, "stream": True} for body in bodies])
    return 0 if rate >= WANTED else 1


if __name__ == "__main__":
    sys.exit(main())
