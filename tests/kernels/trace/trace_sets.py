"""Trace sets as the tests make and read them."""

import json

from tests.harness import read_lines, run_batch
from tests.rank.models.test_models import miniature_cases

SAMPLINGS = [{"temperature": 0}, {"top_k": 5, "top_p": 0.8}, {"top_p": 0.5}, {}]


def answer_variously(folder, model, *flags, **options):
    """The choices for prompts of several lengths, each sampled in its own way."""
    folder.mkdir(exist_ok=True)
    fields = {"max_tokens": 20, "ignore_eos": True, "seed": 1, "logprobs": 0}
    requests = [
        {"prompt": case["prompt"]} | fields | sampling
        for case, sampling in zip(miniature_cases("qwen3")[1:5], SAMPLINGS, strict=True)
    ]
    requests = [request | {"prompt": [t % 500 for t in request["prompt"]]} for request in requests]
    lines, _ = run_batch(folder, model, requests, "--max-model-len", 256, *flags, **options)
    return [line["response"]["body"]["choices"] for line in lines]


def definitions(folder):
    return {path.stem: json.loads(path.read_text()) for path in folder.glob("definitions/*/*")}


def workloads(folder, definition):
    (path,) = folder.glob(f"workloads/*/{definition}.jsonl")
    return [line["workload"] for line in read_lines(path)]


def add_traces(folder, definition, solution, latency=1.0, status="PASSED"):
    """What `flashinfer-bench run` would add, which needs a GPU."""
    evaluation = {"status": status, "timestamp": "now", "environment": {"hardware": "cpu"}}
    evaluation["correctness"] = {}
    if status == "PASSED":
        evaluation["performance"] = {"latency_ms": latency}
    (folder / "traces").mkdir(exist_ok=True)
    with open(folder / "traces" / f"{definition}.jsonl", "a") as file:
        for workload in workloads(folder, definition):
            trace = {"definition": definition, "workload": workload, "solution": solution}
            print(json.dumps(trace | {"evaluation": evaluation}), file=file)
