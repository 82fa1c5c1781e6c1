"""A million requests take ten times as long as 100,000, and little more memory; and `check`
reads a million tokens a second on a core."""

import os
import re
import resource

import pytest

from tests.harness import lockstep, read_lines, write_lines
from tests.launcher.batch.jobs import Job

pytestmark = [pytest.mark.full, pytest.mark.alone]


def measure(job, model):
    """CPU seconds, and the peak of resident bytes."""
    flags = ["--model", model, "--load-format", "dummy", "--kv-cache-tokens", 8192]
    one_thread = {**os.environ, "OMP_NUM_THREADS": "1"}  # so that no CPU time is spent spinning
    with job.start(*flags, "--progress", "off", env=one_thread) as process:
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024


def test_time_and_memory_grow_with_the_job_and_no_faster(tmp_path, tiny_model):
    fresh, resumed = [], []
    for count in (100_000, 1_000_000):
        job = Job(tmp_path, name=f"{count}.jsonl")
        with job.input.open("w") as file:
            for i in range(count):
                file.write(f'{{"custom_id": "q{i}", "prompt": [{i % 64}], "max_tokens": 1}}\n')
        fresh.append(measure(job, tiny_model))
        resumed.append(measure(job, tiny_model))
        assert job.manifest()["requests"]["resumed"] == count
        job.out.unlink()
    for name, (small, large) in (("fresh", fresh), ("resumed", resumed)):
        ratio, added = large[0] / small[0], (large[1] - small[1]) / 900_000
        print(f"{name}: {small[0]:.1f} s, {large[0]:.1f} s, {added:.0f} bytes a request")
        assert ratio < 12
        assert added < 200


def test_check_reads_a_million_tokens_a_second(tmp_path, demo_model, shared_data):
    texts = [problem["question"] for problem in read_lines(shared_data / "gsm8k-300.jsonl")]
    chats = [
        {"messages": [{"role": "user", "content": f"{i}. {texts[i % 300]} {texts[i // 300]}"}]}
        for i in range(30_000)
    ]
    source = write_lines(tmp_path / "chats.jsonl", chats)
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    report = lockstep("check", "--model", demo_model, "-i", source, env={"OMP_NUM_THREADS": "1"})
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    tokens = int(re.search(r"prompt tokens\D*([\d,]+)", report.stdout)[1].replace(",", ""))
    print(f"check: {tokens:,} tokens in {seconds:.1f} s, {tokens / seconds:,.0f} a second")
    assert tokens / seconds > 1_000_000
