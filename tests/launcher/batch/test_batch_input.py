"""Files as people save them, and bad lines among good ones."""

import gzip
import json
import random
import re

import pytest

from tests.harness import lockstep
from tests.launcher.batch.jobs import MODEL, Job, answers, request

REQUESTS = [
    request("1", 'braces } ] and a quote " and \\'),
    request("two", "line\u2028separator, caf\u00e9 \U0001f600", stop=["[", "{"]),
    request(str(2**70), [5, 6, 7]),
]
LINES = [json.dumps(value, ensure_ascii=False) for value in REQUESTS]
CLEAN = "".join(line + "\n" for line in LINES)

VARIANTS = {
    "marks, CRLF and blank lines": "\ufeff\r\n" + "\r\n \t\r\n\ufeff".join(LINES),
    "CR": CLEAN.replace("\n", "\r"),
    "joined": "".join(LINES),
    "trailing commas": CLEAN.replace("\n", ",\n"),
    "array": json.dumps(REQUESTS),
    "pretty array": json.dumps(REQUESTS, indent=2),
    "pretty objects": "\n".join(json.dumps(value, indent="\t") for value in REQUESTS),
    "unindented objects": "\n".join(json.dumps(value, indent=0) for value in REQUESTS),
    "numbers": re.sub(r'"(\d+)"', r"\1", CLEAN).replace('tokens": 2', 'tokens": 2.0'),
    "nulls": CLEAN.replace('"POST"', "null").replace('"1"', "null"),
    "UTF-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 without a mark": CLEAN.encode("utf-16-be"),
    "UTF-32": CLEAN.encode("utf-32"),
    "gzip in two members": gzip.compress(CLEAN[:50].encode()) + gzip.compress(CLEAN[50:].encode()),
    "gzip of UTF-16": gzip.compress(CLEAN.encode("utf-16")),
}


@pytest.fixture(scope="module")
def clean_answers(tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("clean"), CLEAN.encode())
    job.run()
    assert [line["error"] for line in job.results()] == [None] * 3
    return answers(job.results())


@pytest.mark.parametrize("name", VARIANTS)
def test_a_file_however_saved_gives_the_clean_result(tmp_path, clean_answers, name):
    text = VARIANTS[name]
    job = Job(tmp_path, text if isinstance(text, bytes) else text.encode())
    job.run()
    assert answers(job.results()) == clean_answers


def check(folder, contents, status=1):
    """The counts of good and bad requests, and the numbers of the bad lines."""
    path = folder / "in.jsonl"
    path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
    result = lockstep("check", "--model", MODEL, "-i", path, status=status)
    good, bad = re.search(r"\((\d+) good, (\d+) bad", result.stdout.replace(",0", "0")).groups()
    return int(good), int(bad), [int(n) for n in re.findall(r"in.jsonl:(\d+):", result.stderr)]


BAD_LINES = [
    (b"not json", "invalid_json", None),
    (b'{"custom_id": "cut", "body": {"prompt": [', "invalid_json", None),
    (b'{"custom_id": "cut", "body":', "invalid_json", None),
    (b'{"prompt": "a"}}', "invalid_json", None),
    (b'{"prompt": "say "hi"}', "invalid_json", None),
    (b'{"custom_id": "comma", "prompt": "a",}', "invalid_json", "comma"),
    (b'[{"role": "user"}, {"role": "user"}]', "invalid_request", None),
    (b'"text"', "invalid_request", None),
    (b'{"custom_id": "latin", "prompt": "caf\xe9"}', "invalid_encoding", "latin"),
    (b'{"custom_id": "half", "prompt": "\\ud83d"}', "invalid_encoding", "half"),
    (b'{"custom_id": "good0", "prompt": "a"}', "duplicate_custom_id", "good0"),
    (b'{"custom_id": [], "prompt": "a"}', "invalid_custom_id", None),
    (b'{"custom_id": "u", "url": "/v1/embeddings", "body": {}}', "invalid_url", "u"),
    (b'{"custom_id": "m", "method": "GET", "body": {}}', "invalid_method", "m"),
    (b'{"custom_id": "b", "body": null}', "invalid_request", "b"),
    (b'{"custom_id": "o", "body": {"prompt": "a"}, "max_tokens": 1}', "invalid_request", "o"),
    (b'{"prompt": ' + b"[" * 9999 + b"]" * 9999 + b"}", "request_too_deep", None),
]


def test_each_bad_line_gets_its_error_and_spares_its_neighbours(tmp_path):
    lines = []
    for i, (bad, _, _) in enumerate(BAD_LINES):
        lines += [json.dumps(request(f"good{i}")).encode(), bad]
    job = Job(tmp_path, b"\n\n".join(lines))
    assert f"{len(BAD_LINES)} failed" in job.run().stderr
    results = job.results()
    assert [line["error"] for line in results[::2]] == [None] * len(BAD_LINES)
    assert len({line["id"] for line in results}) == len(lines)
    for i, (line, (_, code, name)) in enumerate(zip(results[1::2], BAD_LINES, strict=True)):
        assert (line["error"]["code"], line["error"]["line"]) == (code, 4 * i + 3)
        assert line["custom_id"] == (name or str(2 * i + 2))
        assert line["response"]["status_code"] == 400
        assert line["response"]["body"]["error"]["message"] == line["error"]["message"]


@pytest.mark.parametrize("array", [False, True])
def test_a_line_cut_anywhere_costs_only_itself(tmp_path, array):
    whole = json.dumps({"messages": [{"role": "user", "content": 'a"\\'}] * 2, "stop": ["x"]})
    lines = [line for end in range(1, len(whole)) for line in (whole[:end], whole, whole)]
    lines += [whole[:end] for end in range(1, len(whole))]
    text = "[" + ",\n".join(lines) + "\n]" if array else "\n".join(lines)
    bad = [i + 1 for i, line in enumerate(lines) if line != whole]
    assert check(tmp_path, text) == (len(lines) - len(bad), len(bad), bad)


@pytest.mark.parametrize("array", [False, True])
def test_a_broken_pretty_object_is_one_error(tmp_path, array):
    value = {"messages": [{"role": "user", "content": "BREAK"}] * 2}
    values = [value, {"prompt": "a"}, value, {"prompt": "b"}]
    if array:
        text = json.dumps(values, indent=2)
    else:
        text = "\n".join(json.dumps(value, indent=2) for value in values)
    assert check(tmp_path, text.replace("BREAK", 'a"b')) == (2, 2, [1 + array, 16 + array])


def test_an_array_that_was_cut_short_says_so(tmp_path):
    assert check(tmp_path, '[\n{"prompt": "a"},\n{"prompt": "b"},\n') == (2, 1, [1])


def test_a_bad_line_does_not_take_the_id_of_a_good_one(tmp_path):
    assert check(tmp_path, 'oops\n{"custom_id": 1, "prompt": "a"}') == (1, 1, [1])


def test_a_request_over_the_size_limit_is_passed_over(tmp_path):
    large = '{"prompt": "' + "a" * (65 << 20) + '"}'
    assert check(tmp_path, f'[{{"prompt": "a"}}, {large}, {{"prompt": "b"}}]') == (2, 1, [1])


def test_characters_and_line_ends_that_straddle_reads(tmp_path):
    pick = random.Random(1)
    lines = [f'{{"user": "{"😀" * pick.randrange(40)}", "prompt": [5]}}' for _ in range(9000)]
    text = "\r\n".join([*lines, "oops"])
    for contents in (text.encode(), gzip.compress(text.encode("utf-16"))):
        assert check(tmp_path, contents) == (9000, 1, [9001])


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "holds no requests"),
        (b"[]\n", "holds no requests"),
        (gzip.compress(CLEAN.encode())[:-20], "ends early"),
        (b"\x28\xb5\x2f\xfd....", "compressed with zstd"),
        (None, "No such file"),
    ],
)
def test_an_unreadable_file_is_refused_and_leaves_nothing(tmp_path, contents, message):
    job = Job(tmp_path, contents)
    assert message in job.run(status=2).stderr
    assert job.files() == []


def test_check_counts_tokens_and_shared_prefixes(tmp_path):
    prefix = list(range(10, 42))
    job = Job(tmp_path, [request(f"q{i}", prefix + [100 + i] * (8 + i)) for i in range(3)])
    report = lockstep("check", "--model", MODEL, "-i", job.input).stdout
    assert "prompt tokens     123\n" in report
    assert "at most 6\n" in report
    assert "42 tokens, on line 3" in report
    assert "52.0% of prompt tokens (64)" in report
    short = lockstep("check", "--model", MODEL, "-i", job.input, "--max-model-len", 43, status=1)
    assert re.findall(r"in.jsonl:(\d+):", short.stderr) == ["3"]


def test_good_lines_survive_any_litter_between_them(tmp_path):
    pick = random.Random(2)
    pieces = [*'{}[]",:\\ \t\0x1', "\ufeff", '"a":', '{"a":[', '"custom_id"', "9" * 20]
    good = '{"prompt": [5], "max_tokens": 1}'
    lines = [good]
    for _ in range(900):
        litter = "".join(pick.choices(pieces, k=pick.randrange(12)))
        lines += [litter, good, good]
    path = tmp_path / "in.jsonl"
    path.write_text("\n".join(lines))
    result = lockstep("check", "--model", MODEL, "-i", path, status=1)
    assert "(1,801 good" in result.stdout
    assert all(lines[int(n) - 1] != good for n in re.findall(r"in.jsonl:(\d+):", result.stderr))
