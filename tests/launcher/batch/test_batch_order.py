"""Looking ahead in the file brings common prefixes together, and starts long requests early."""

import random

import pytest

from tests.harness import write_lines
from tests.launcher.batch.jobs import Job, answers, numbered, request


def questions_on_documents(count, documents, document_tokens, preamble=()):
    pick = random.Random(count)
    texts = [[*preamble, *pick.choices(range(64), k=document_tokens)] for _ in range(documents)]
    prompts = [texts[i % documents] + pick.choices(range(64), k=20) for i in range(count)]
    pick.shuffle(prompts)
    return [request(f"q{i}", p, max_tokens=pick.choice([1, 2, 4])) for i, p in enumerate(prompts)]


@pytest.mark.parametrize("tokens", [256, pytest.param(4096, marks=pytest.mark.full)])
def test_shuffled_prefixes_hit_a_cache_that_holds_five(tmp_path, tiny_model, tokens):
    job = Job(tmp_path, questions_on_documents(5000, 50, tokens))
    job.run("--model", tiny_model, "--load-format", "dummy", "--kv-cache-tokens", 5 * tokens)
    share = job.manifest()["tokens"]["cached"] / ((5000 - 50) * tokens)
    print(f"prefixes of {tokens} tokens: {share:.1%} of the possible hits")
    assert share >= 0.9
    assert [line["custom_id"] for line in job.results()] == [f"q{i}" for i in range(5000)]


def test_documents_behind_one_preamble_and_the_answers_stay_the_same(tmp_path):
    requests = questions_on_documents(60, 10, 48, preamble=range(32))
    for each in requests:
        each["body"]["temperature"] = 1
    job = Job(tmp_path, requests)
    job.run("--kv-cache-tokens", 256)
    assert job.manifest()["tokens"]["cached"] >= 0.9 * (59 * 32 + 50 * 48)
    ordered = answers(job.results())
    write_lines(job.input, requests[::-1])
    job.run("--overwrite", "--no-enable-prefix-caching")
    assert answers(job.results())[::-1] == ordered


def test_a_long_request_at_the_end_runs_beside_the_short_ones(tmp_path):
    job = Job(tmp_path, [*numbered(150, max_tokens=4), request("long", max_tokens=200)])
    job.run("--max-num-seqs", 4)
    assert job.manifest()["steps"] < 220  # in the file's order it is 150 + 200
    assert job.results()[-1]["custom_id"] == "long"
