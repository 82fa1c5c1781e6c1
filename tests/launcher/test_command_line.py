import re

import pytest

from tests.harness import ROOT, lockstep
from tests.launcher.batch.jobs import Job, numbered

RUN = ["run", "--model", "m", "-i", "in", "-o", "out"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["rnu"], "did you mean run?"),
        (["frobnicate"], "`lockstep --help` lists the commands"),
        ([], "a command is missing"),
        ([*RUN, "--max-model-length", "8"], "did you mean --max-model-len?"),
        ([*RUN, "--tensor_paralel_size=2"], "did you mean --tensor-parallel-size?"),
        ([*RUN, "--no-prefix-caching"], "did you mean --no-enable-prefix-caching?"),
        ([*RUN, "--verify"], "run does not take --verify"),
        ([*RUN, "--tp", "0"], "--tp takes a whole number from 1 to 65,536, not '0'"),
        ([*RUN, "--tp", "1.5"], "whole number"),
        ([*RUN, "--seed", "9" * 20], "whole number"),
        ([*RUN, "--gpu-memory-utilization", "90"], "from 0.001 to 1, not '90'"),
        ([*RUN, "--temperature", "nan"], "takes a number"),
        ([*RUN, "--device", "tpu"], "auto|cpu|cuda"),
        ([*RUN, "--shard", "5/4"], "K/N"),
        ([*RUN, "--shard", "0/0"], "K/N"),
        ([*RUN, "--tp"], "--tp needs a value"),
        ([*RUN, "--tokenizer", "--overwrite"], "--tokenizer needs a value"),
        ([*RUN, "stray"], "unexpected argument 'stray'"),
        (RUN[:5], "-o is missing"),
    ],
)
def test_mistakes_are_refused_with_the_way_out(words, message):
    assert message in lockstep(*words, status=2).stderr


def test_ranks_say_things_once():
    assert lockstep("--version", ranks=3).stdout.count("lockstep") == 1
    assert lockstep(*RUN, "--tpp", ranks=3, status=2).stderr.count("did you mean") == 1


def test_spellings_of_flags(tmp_path):
    job = Job(tmp_path, numbered(1))
    flags = "--max_model_len=1K --max-num-seqs 9 --max-num-seqs 7 --kv-cache-tokens 1.6k -tp 1"
    job.run(*flags.split(), "--no-enable_prefix_caching", "--async-scheduling=false")
    settings = job.manifest()["settings"]
    assert (settings["max_model_len"], settings["max_num_seqs"]) == (1024, 7)
    assert settings["kv_cache_tokens"] == 1600
    assert not settings["enable_prefix_caching"]
    assert not settings["async_scheduling"]


def test_every_command_and_flag_is_documented():
    page = (ROOT / "docs" / "commands.md").read_text().replace("[no-]", "")
    commands = re.findall(r"^  (\w+) ", lockstep("--help").stdout, re.MULTILINE)
    assert "run" in commands
    for name in commands:
        assert f"lockstep {name}" in page
        explained = lockstep(name, "--help").stdout.replace("[no-]", "")
        for flag in re.findall(r"^  (--[\w-]+)", explained, re.MULTILINE):
            assert f"`{flag}" in page
