"""The files that a job writes, and what running it again does with them."""

import json
import os
import resource
import shutil

import pytest

from tests.harness import MINIATURES, lockstep, write_lines
from tests.launcher.batch.jobs import MODEL, Job, answers, numbered, request


def test_results_are_in_input_order_and_the_manifest_counts_them(tmp_path):
    requests = [request(f"q{i}", [7] * 40 + [i], max_tokens=12 - i) for i in range(10)]
    job = Job(tmp_path, [*requests, request("bad", temperature=-1)])
    log = job.run(ranks=2).stderr
    assert log.count("11 requests: 10 succeeded, 1 failed, 10 cut off at max_tokens") == 1
    assert "in.jsonl:11: " in log
    assert job.files() == ["out.jsonl", "out.jsonl.manifest.json"]
    results = job.results()
    assert [line["custom_id"] for line in results] == [*(f"q{i}" for i in range(10)), "bad"]
    assert list(results[0]) == ["id", "custom_id", "response", "error"]
    assert list(results[0]["response"]) == ["status_code", "request_id", "body"]

    manifest = job.manifest()
    usages = [line["response"]["body"]["usage"] for line in results[:10]]
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    assert (manifest["format"], manifest["status"]) == (1, "finished")
    assert manifest["requests"] == dict(total=11, succeeded=10, failed=1, resumed=0, cut_off=10)
    assert manifest["tokens"] == {"prompt": 410, "cached": cached, "generated": 75}
    assert cached > 0
    assert sum(manifest["collectives"].values()) > 0
    assert manifest["settings"]["tp"] == 2
    assert manifest["memory"]["planned"] == sum(manifest["memory"]["plan"].values())


def test_only_failed_new_and_edited_requests_are_computed_again(tmp_path):
    requests = [*numbered(4), request("bad", top_p=7)]
    job = Job(tmp_path, requests)
    job.run()
    before = job.out.read_bytes().splitlines()
    requests[1]["body"]["max_tokens"] = 3
    requests[2]["body"] = dict(reversed(requests[2]["body"].items()), seed=None)
    requests[4]["body"]["top_p"] = 1
    write_lines(job.input, [request("new"), *reversed(requests[1:])])
    assert "2 earlier answers were dropped" in job.run(ranks=2).stderr
    after = job.out.read_bytes().splitlines()
    assert [line["custom_id"] for line in job.results()] == ["new", "bad", "q3", "q2", "q1"]
    assert after[2:4] == [before[3], before[2]]
    manifest = job.manifest()
    assert manifest["requests"] == dict(total=5, succeeded=5, failed=0, resumed=2, cut_off=5)
    assert manifest["tokens"]["generated"] == 7


def test_a_changed_default_edits_the_requests_that_rely_on_it(tmp_path):
    job = Job(tmp_path, [request("own"), request("default", temperature=None)])
    job.run("--temperature", 0.5)
    for flags, resumed in [(("--temperature", 0.5), 2), (("--seed", 3, "--temperature", 0.5), 1)]:
        job.run(*flags)
        assert job.manifest()["requests"]["resumed"] == resumed
    job.run("--seed", 3, "--temperature", 0.5, "--overwrite")
    assert job.manifest()["requests"]["resumed"] == 0


DAMAGE = {
    "torn": lambda lines: b"".join(lines[:3]) + lines[3][:-30],
    "no last newline": lambda lines: b"".join(lines[:3])[:-1],
    "zeros": lambda lines: lines[0] + b"\0" * 99 + lines[1][99:] + lines[4] + lines[2],
    "doubled": lambda lines: b"".join(lines[:3] * 2).replace(b"\n", b"\r\n"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_partial_file_keeps_its_whole_lines(tmp_path, damage):
    job = Job(tmp_path, numbered(6))
    job.run()
    expected = answers(job.results())
    job.partial.write_bytes(DAMAGE[damage](job.out.read_bytes().splitlines(keepends=True)))
    job.out.unlink()
    job.run()
    assert answers(job.results()) == expected
    assert job.manifest()["requests"]["resumed"] == 3


def test_the_clock_is_that_of_the_first_start(tmp_path):
    job = Job(tmp_path, numbered(1))
    job.run()
    (line,) = job.results()
    line["id"] = line["id"].replace(f"_{line['response']['body']['created']:x}_", "_3b9aca00_")
    write_lines(job.out, [line])
    write_lines(job.input, numbered(2))
    job.run()
    assert job.results()[1]["response"]["body"]["created"] == 10**9


def test_a_full_disk_loses_nothing(tmp_path):
    job = Job(tmp_path, numbered(30, max_tokens=1, user="u"))
    os.mkfifo(tmp_path / "pipe")
    with job.start("-i", tmp_path / "pipe") as process, open(tmp_path / "pipe", "wb") as pipe:
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (6000, 6000))
        pipe.write(job.input.read_bytes())
        pipe.close()
        assert "out.jsonl.partial: cannot write: File too large" in process.stderr.read()
    assert process.returncode == 1
    saved = job.saved()
    assert 0 < saved < 30
    job.run()
    assert job.manifest()["requests"]["resumed"] == saved
    assert len(job.results()) == 30


def test_results_of_another_model_or_template_are_left_alone(tmp_path):
    job = Job(tmp_path, numbered(2))
    job.run()
    before = job.out.read_bytes()
    (tmp_path / "template").write_text("{{ messages[0].content }}")
    for flags in (
        ("--model", MINIATURES / "qwen2"),
        ("--load-format", "dummy"),
        ("--chat-template", tmp_path / "template"),
    ):
        assert "another model" in job.run(*flags, status=2).stderr
    job.run("--tp", 2, status=2)
    job.run("--model", shutil.copytree(MODEL, tmp_path / "copy"))
    assert job.out.read_bytes() == before
    assert job.files() == ["out.jsonl", "out.jsonl.manifest.json"]


@pytest.mark.parametrize(
    ("suffix", "contents", "message"),
    [
        ("", "notes\n", "not written by lockstep"),
        ("", '{"id": "batch_req_1", "response": {}}\n', "not written by lockstep"),
        (".partial", "notes\n", "not written by lockstep"),
        ("", '{"id": "batch_req_v2_0", "response": {}}\n', "another version"),
    ],
)
def test_a_foreign_file_is_replaced_only_on_request(tmp_path, suffix, contents, message):
    job = Job(tmp_path, numbered(1))
    foreign = tmp_path / f"out.jsonl{suffix}"
    foreign.write_text(contents)
    assert message in job.run(status=2).stderr
    assert (job.files(), foreign.read_text()) == ([foreign.name], contents)
    job.run("--overwrite")
    assert len(job.results()) == 1


def test_the_output_cannot_be_the_input_or_nowhere(tmp_path):
    job = Job(tmp_path, numbered(1))
    before = job.input.read_bytes()
    job.out.symlink_to(job.input)
    assert "same file as the input" in job.run("--overwrite", status=2).stderr
    assert job.input.read_bytes() == before
    assert "folder does not exist" in job.run("-o", tmp_path / "no" / "out", status=2).stderr
    assert "Is a directory" in job.run("-o", tmp_path, status=2).stderr


def test_standard_input_and_output(tmp_path):
    job = Job(tmp_path, [request("long", max_tokens=30), *numbered(3)])
    job.run(ranks=2)
    piped = job.run("-i", "-", "-o", "-", stdin=job.input.read_text(), ranks=2).stdout
    assert answers(map(json.loads, piped.splitlines())) == answers(job.results())


def test_failures_and_the_exit_status(tmp_path):
    bad = [request(f"bad{i}", top_p=7) for i in range(3)]
    job = Job(tmp_path, bad)
    assert "not one request succeeded" in job.run(status=1).stderr
    assert len(job.results()) == 3
    write_lines(job.input, numbered(2) + bad)
    assert "--max-failures" in job.run("--max-failures", 2, status=1).stderr
    assert not job.out.exists()
    job.run("--max-failures", 3)
    assert len(job.results()) == 5


def test_shards_merge_into_the_whole_job(tmp_path):
    whole = Job(tmp_path, [*numbered(4), request("q0"), {"prompt": "bare", "seed": 1}, "bad"])
    whole.run()
    parts = [Job(tmp_path, name=f"part{k}") for k in range(3)]
    for k, part in zip((0, 1, 2), parts, strict=True):
        part.run("--shard", f"{k}/3")
    merged = Job(tmp_path, name="merged")
    paths = [part.out for part in parts]

    def refusal(*given):
        return lockstep("merge", "-o", merged.out, *given, status=2).stderr

    assert "shard 1/3 is missing" in refusal(paths[0], paths[2])
    assert "the same shard" in refusal(*paths, paths[2])
    assert "same number of shards" in refusal(*paths, whole.out)
    lockstep("merge", "-o", merged.out, *sorted(tmp_path.glob("part*"), reverse=True))
    assert answers(merged.results()) == answers(whole.results())
    assert merged.manifest()["requests"] == whole.manifest()["requests"]

    last = Job(tmp_path, name="last")
    last.run("--shard", "3/3")
    assert answers(last.results()) == answers(parts[0].results())
    write_lines(whole.input, numbered(7))
    last.run("--shard", "3/3")
    assert "same input" in refusal(last.out, *paths[1:])
