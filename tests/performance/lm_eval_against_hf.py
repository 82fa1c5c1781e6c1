"""Runs lm-eval, unmodified, on a served model and on `--model hf`, and compares the two.

    python -m tests.performance.lm_eval_against_hf [--model M] [--problems N]

The tasks are lm-eval's own 5-shot GSM8K, and a choice among four answers to the same problems by
log-likelihood. The shots are the file's five shortest problems, the same for all. The reference
runs in FP32, and is kept in --work, as are all samples. The exit status is 1 if an accuracy is
more than two standard errors of the difference away, or if a choice differs that was no near-tie.
"""

import argparse
import importlib.util
import json
import math
import os
import subprocess
import sys
from pathlib import Path

from tests.harness import BUILD, SHARED, read_lines, write_lines
from tests.launcher.http.servers import serving
from tests.published import demo_folder

SHOTS = 5
STOPS = ["Question:", "</s>", "<|im_end|>"]  # the task's own
FORMATS = {"BF16": [], "FP8": ["--quantization", "fp8"]}
# The reference's lead, in nats, under which a choice may go the other way.
NEAR_TIE = {"BF16": 0.25, "FP8": 1.0}


def with_choices(problem, position):
    answer = int(problem["answer"].rpartition("####")[2].replace(",", ""))
    choices = [str(answer + step) for step in (1, 10, answer + 11)]
    choices.insert(position, str(answer))
    return {"question": problem["question"], "choices": choices, "label": position}


def write_tasks(folder, source, count, max_tokens):
    """JSON is YAML too."""
    problems = read_lines(source)
    shots = sorted(problems, key=lambda each: len(each["question"] + each["answer"]))[:SHOTS]
    asked = [problem for problem in problems if problem not in shots][:count]
    choices = [with_choices(problem, i % 4) for i, problem in enumerate(asked)]

    def dataset(name, **splits):
        files = {
            split: str(write_lines(folder / f"{name}-{split}.jsonl", lines))
            for split, lines in splits.items()
        }
        return {"task": name, "dataset_path": "json", "dataset_kwargs": {"data_files": files}}

    package = Path(importlib.util.find_spec("lm_eval").origin).parent
    generation = {
        **dataset("generation", train=shots, test=asked),
        "include": str(package / "tasks" / "gsm8k" / "gsm8k.yaml"),
        "dataset_name": None,
        "tag": [],
        "num_fewshot": SHOTS,
        "fewshot_config": {"sampler": "first_n"},
        "generation_kwargs": {"until": STOPS, "do_sample": False, "max_gen_toks": max_tokens},
    }
    choice = {
        **dataset("choice", test=choices),
        "output_type": "multiple_choice",
        "test_split": "test",
        "doc_to_text": "Question: {{question}}\nThe answer is",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}],
    }
    for task in (generation, choice):
        (folder / f"{task['task']}.yaml").write_text(json.dumps(task))


def evaluate(folder, name, *flags):
    tasks = ",".join(str(folder / f"{task}.yaml") for task in ("generation", "choice"))
    words = [sys.executable, "-m", "lm_eval", "--tasks", tasks, "--log_samples", *flags]
    env = {**os.environ, "HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(folder / "datasets")}
    subprocess.run([*words, "--output_path", folder / name], check=True, env=env)


def samples(folder, name, task, kind):
    """Those of the latest run, in the order of the problems."""
    lines = read_lines(max((folder / name).rglob(f"samples_{task}_*.jsonl")))
    return sorted((line for line in lines if line["filter"] == kind), key=lambda s: s["doc_id"])


def compare_accuracy(what, ours, theirs):
    count = len(ours)
    rates = [sum(scores) / count for scores in (ours, theirs)]
    error = math.sqrt(sum(rate * (1 - rate) for rate in rates) / count)
    print(f"  {what}: {rates[0]:.1%} against {rates[1]:.1%}, standard error {error:.1%}")
    return abs(rates[0] - rates[1]) <= 2 * error


def compare_generation(folder, name):
    good = True
    for kind in ("strict-match", "flexible-extract"):
        runs = [samples(folder, run, "generation", kind) for run in (name, "hf")]
        good &= compare_accuracy(kind, *([s["exact_match"] for s in run] for run in runs))
    pairs = list(zip(*runs, strict=True))
    texts = [[sample["resps"][0][0] for sample in pair] for pair in pairs]
    answers = sum(ours["filtered_resps"] == theirs["filtered_resps"] for ours, theirs in pairs)
    first_lines = sum(ours.split("\n")[0] == theirs.split("\n")[0] for ours, theirs in texts)
    print(f"  the same whole text: {sum(ours == theirs for ours, theirs in texts)} of {len(texts)}")
    print(f"  the same first line: {first_lines}; the same final number: {answers}")
    return good


def compare_choices(folder, name):
    runs = [samples(folder, run, "choice", "none") for run in (name, "hf")]
    good = compare_accuracy("choice", *([s["acc"] for s in run] for run in runs))
    scores = [[[float(each[0]) for each in s["filtered_resps"]] for s in run] for run in runs]
    leads, gaps = [], []
    for ours, theirs in zip(*scores, strict=True):
        leads.append(max(theirs) - theirs[ours.index(max(ours))])
        gaps += [abs(a - b) for a, b in zip(ours, theirs, strict=True)]
    print(f"  the same choice: {leads.count(0)} of {len(leads)}")
    print(f"  the reference's largest lead over another choice that was made: {max(leads):.3f}")
    print(f"  log-likelihoods differ by {sum(gaps) / len(gaps):.3f}, and {max(gaps):.3f} at most")
    return good and max(leads) < NEAR_TIE[name]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", type=Path, help="a folder; the demo model unless given")
    parser.add_argument("--data", type=Path, default=SHARED / "data" / "gsm8k-300.jsonl")
    parser.add_argument("--problems", type=int, default=100)
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--formats", nargs="*", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--hf-device", default="cpu")
    parser.add_argument("--work", type=Path, default=BUILD / "lm-eval")
    options = parser.parse_args()
    model = options.model or demo_folder()
    title = f"{model.name}-{options.problems}x{options.max_tokens}"
    folder = options.work.resolve() / title
    folder.mkdir(parents=True, exist_ok=True)
    write_tasks(folder, options.data, options.problems, options.max_tokens)

    for name in options.formats:
        flags = [*FORMATS[name], "--max-model-len", 2048]
        with serving(model, *flags, ranks=options.ranks) as server:
            arguments = f"base_url={server.url}/v1/completions,num_concurrent=4,timeout=36000"
            flags = ["--model_args", f"model=served,{arguments}", "--batch_size", "25"]
            evaluate(folder, name, "--model", "local-completions", *flags)
    if not any((folder / "hf").rglob("samples_*")):
        arguments = f"pretrained={model},dtype=float32"
        flags = ["--model_args", arguments, "--device", options.hf_device]
        evaluate(folder, "hf", "--model", "hf", *flags)
    good = True
    for name in options.formats:
        print(f"{name} on {options.ranks} ranks, against hf in FP32", flush=True)
        good &= compare_generation(folder, name) & compare_choices(folder, name)
    return 0 if good else 1


if __name__ == "__main__":
    sys.exit(main())
