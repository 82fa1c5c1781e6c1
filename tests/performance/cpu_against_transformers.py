"""Times the same 64 chat requests through lockstep and transformers, on the same cores.

    python -m tests.performance.cpu_against_transformers

Both decode greedily to a fixed length, without prefix caching. lockstep's clock covers its whole
process, start-up and loading included; that of transformers covers only `generate`. The exit status
is 1 if lockstep is slower than the best of transformers' number formats.
"""

import argparse
import itertools
import os
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers

from tests.harness import run_batch
from tests.published import DEMO_MODEL, demo_folder

TASKS = [
    "Explain {} to a child.",
    "Write a short poem about {}.",
    "What are three common mistakes that people make about {}?",
    "Give a brief history of {}.",
    "Why should anyone care about {}?",
    "Write a quiz question about {}, with four possible answers.",
    "Describe {} in the style of a newspaper report.",
    "What would you read first to learn about {}, and why?",
]
TOPICS = ["tides", "vaccines", "jazz", "compilers", "volcanoes", "chess", "bread", "the calendar"]
CHATS = [
    [{"role": "user", "content": task.format(topic)}]
    for task, topic in itertools.product(TASKS, TOPICS)
]


@dataclass
class Run:
    name: str
    seconds: float = 0
    cpu_seconds: float = 0
    load: float = 0
    prompts: list | None = None
    answers: list | None = None

    @property
    def rate(self):
        return sum(map(len, self.answers)) / self.seconds


@contextmanager
def timed(run):
    start, cpu_start = time.perf_counter(), sum(os.times()[:4])
    yield
    run.seconds = time.perf_counter() - start
    run.cpu_seconds = sum(os.times()[:4]) - cpu_start
    run.load = os.getloadavg()[0]


def run_lockstep(model, tokens, threads):
    settings = {"max_tokens": tokens, "min_tokens": tokens, "temperature": 0}
    requests = [{"messages": chat, "return_token_ids": True, **settings} for chat in CHATS]
    flags = ["--device", "cpu", "--no-enable-prefix-caching"]
    run = Run("lockstep")
    with tempfile.TemporaryDirectory() as folder:
        env = {"OMP_NUM_THREADS": str(threads), "LOCKSTEP_CACHE": f"{folder}/converted"}
        run_batch(Path(folder), model, requests[:1], *flags, env=env)  # converts the weights
        with timed(run):
            results, _ = run_batch(Path(folder), model, requests, *flags, env=env)
    choices = [result["response"]["body"]["choices"][0] for result in results]
    run.prompts = [choice["prompt_token_ids"] for choice in choices]
    run.answers = [choice["token_ids"] for choice in choices]
    return run


def run_transformers(folder, tokens, dtype):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    batch = tokenizer.apply_chat_template(
        CHATS, add_generation_prompt=True, padding=True, return_dict=True, return_tensors="pt"
    )
    ids, mask = batch["input_ids"], batch["attention_mask"]
    model.generate(ids[:1], attention_mask=mask[:1], max_new_tokens=2, do_sample=False)  # warms up
    run = Run(f"transformers {dtype}")
    with timed(run):
        output = model.generate(
            **batch, max_new_tokens=tokens, min_new_tokens=tokens, do_sample=False
        )
    run.prompts = [row[kept.bool()].tolist() for row, kept in zip(ids, mask, strict=True)]
    run.answers = output[:, ids.shape[1] :].tolist()
    return run


def report(run):
    print(
        f"{run.name:28} {run.rate:7.1f} output tokens/s  {run.seconds:6.1f} s"
        f"  {run.cpu_seconds:6.1f} CPU s  load {run.load:.1f}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--output-len", type=int, default=64)
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    arguments = parser.parse_args()
    threads = len(os.sched_getaffinity(0))
    torch.set_num_threads(threads)
    transformers.logging.disable_progress_bar()
    model = str(demo_folder())

    ours = run_lockstep(model, arguments.output_len, threads)
    print(
        f"{DEMO_MODEL} on {threads} cores: {len(CHATS)} requests, "
        f"{sum(map(len, ours.prompts)):,} tokens in, {sum(map(len, ours.answers)):,} out"
    )
    report(ours)
    best = 0
    for dtype in arguments.dtypes:
        theirs = run_transformers(model, arguments.output_len, dtype)
        assert theirs.prompts == ours.prompts, "the two were given different prompts"
        assert list(map(len, theirs.answers)) == list(map(len, ours.answers))
        report(theirs)
        best = max(best, theirs.rate)
    print(f"lockstep runs at {ours.rate / best:.2f} times the best rate of transformers")
    return 0 if ours.rate >= best else 1


if __name__ == "__main__":
    sys.exit(main())
