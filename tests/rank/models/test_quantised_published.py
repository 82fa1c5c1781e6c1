"""What quantisation costs a model with published weights. Run with -s for the figures.

The API gives the 20 likeliest tokens, so a divergence is taken over the tokens that both
distributions list, and all others as one. The reference's is taken in the same way.
"""

import functools
import math
import os
from pathlib import Path

import numpy as np
import pytest

from tests.harness import read_lines, run_batch

pytestmark = pytest.mark.full

PROBLEMS = int(os.environ.get("LOCKSTEP_PERPLEXITY_PROBLEMS", "30"))
LONG_PROMPT = 4000
ALTERNATIVES = 20


def score(folder, model, prompts, alternatives, *flags):
    """For each prompt and each token but its first: log-probabilities by token id."""
    requests = [
        {"prompt": prompt, "max_tokens": 0, "prompt_logprobs": alternatives} for prompt in prompts
    ]
    limits = ["--max-model-len", 4096, "--kv-cache-tokens", 8192]
    lines, _ = run_batch(folder, model, requests, *limits, *flags, timeout=3600)
    return [line["response"]["body"]["choices"][0]["prompt_logprobs"][1:] for line in lines]


@pytest.fixture(scope="module")
def encode(demo_model):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(Path(demo_model) / "tokenizer.json"))
    return lambda text: tokenizer.encode(text).ids


@pytest.fixture(scope="module")
def problems(shared_data):
    lines = read_lines(shared_data / "gsm8k-300.jsonl")
    return [f"{line['question']}\n{line['answer']}" for line in lines]


@pytest.fixture(scope="module")
def scored(encode, problems):
    return [encode(problem) for problem in problems[:PROBLEMS]]


@pytest.fixture(scope="module")
def perplexity(demo_model, scored, tmp_path_factory):
    @functools.cache
    def under(*flags):
        answers = score(tmp_path_factory.mktemp("perplexity"), demo_model, scored, 0, *flags)
        logprobs = [
            row[str(token)]["logprob"]
            for prompt, rows in zip(scored, answers, strict=True)
            for token, row in zip(prompt[1:], rows, strict=True)
        ]
        result = math.exp(-np.mean(logprobs))
        print(f"\n{flags}: perplexity {result:.4f} over {len(logprobs)} tokens")
        return result

    return under


def test_an_fp8_cache_keeps_the_perplexity(perplexity):
    assert 0 < abs(perplexity("--kv-cache-dtype", "fp8") / perplexity() - 1) <= 0.02


def test_fp8_weights_cost_the_perplexity_that_their_rounding_does(perplexity, demo_model, scored):
    """So small a model loses more than 2% to the rounding itself, whatever runs it."""
    from tests.miniatures.rounded_published import perplexity_in_fp8

    reference = perplexity_in_fp8(demo_model, scored)
    print(f"\nthe reference in FP8: perplexity {reference:.4f}")
    assert perplexity("--quantization", "fp8") == pytest.approx(reference, rel=0.02)
    assert perplexity("--quantization", "fp8") != perplexity()


@pytest.fixture(scope="module")
def prompts(encode, problems):
    """One long prompt, and then a paragraph in each of six languages."""
    paragraphs = Path(__file__).with_name("languages.txt").read_text(encoding="utf-8").splitlines()
    return [encode("\n\n".join(problems))[:LONG_PROMPT], *map(encode, paragraphs)]


@pytest.fixture(scope="module")
def ours(demo_model, prompts, tmp_path_factory):
    def listed(row):
        return {id: entry["logprob"] for id, entry in row.items() if entry["rank"] <= ALTERNATIVES}

    @functools.cache
    def under(cache):
        flags = ["--kv-cache-dtype", cache]
        answers = score(tmp_path_factory.mktemp(cache), demo_model, prompts, ALTERNATIVES, *flags)
        return [list(map(listed, rows)) for rows in answers]

    return under


@pytest.fixture(scope="module")
def theirs(demo_model, prompts):
    from tests.miniatures.rounded_published import likeliest_tokens

    return functools.cache(lambda cache: likeliest_tokens(demo_model, cache, prompts, ALTERNATIVES))


def divergence(exact, rounded):
    common = exact.keys() & rounded.keys()
    p, q = (np.exp([row[token] for token in common]) for row in (exact, rounded))
    p, q = (np.append(listed, max(1 - listed.sum(), 1e-6)) for listed in (p, q))
    return np.sum(p * np.log(p / q))


def distance(answers, cache, part):
    """The mean divergence from the BF16 cache, and how often both have the same likeliest token."""
    exact, rounded = (sum(answers(name)[part], []) for name in ("bfloat16", cache))
    pairs = list(zip(exact, rounded, strict=True))
    agreements = [max(p, key=p.get) == max(q, key=q.get) for p, q in pairs]
    return np.mean([divergence(p, q) for p, q in pairs]), np.mean(agreements), len(pairs)


@pytest.mark.parametrize("cache", ["fp8", "nvfp4"])
@pytest.mark.parametrize("part", [slice(1), slice(1, None)], ids=["long", "not English"])
def test_a_cache_diverges_no_more_than_its_rounding_explains(cache, part, ours, theirs):
    our_divergence, our_agreement, tokens = distance(ours, cache, part)
    their_divergence, their_agreement, _ = distance(theirs, cache, part)
    print(
        f"\n{cache}, {tokens} tokens: divergence {our_divergence:.5f}, top-1 {our_agreement:.2%};"
        f" the reference has {their_divergence:.5f} and {their_agreement:.2%}"
    )
    assert 0 < our_divergence <= 1.5 * their_divergence
