"""Constrained requests through the engine. The miniatures' weights are random, so whatever order
there is in an answer comes from the masks."""

import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from tokenizers import Tokenizer

from tests.harness import MINIATURES, lockstep, run_batch, write_lines
from tests.launcher.grammar.schemas import BOOLEAN, SCHEMAS, strict, typed, validate
from tests.launcher.http.servers import serving

HELLO = [{"role": "user", "content": "Hello"}]
SMALL = strict(n=typed("integer", minimum=0, maximum=99), ok=BOOLEAN)
TOOLS = [
    {"type": "function", "function": {"name": "count", "parameters": SMALL}},
    {"type": "function", "function": {"name": "rest"}},
]


def favour(model, bias, *tokens):
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    spelled = [t if t in tokenizer.get_vocab() else f"<0x{ord(t):02X}>" for t in tokens]
    return {str(tokenizer.token_to_id(token)): bias for token in spelled}


def under(schema, **fields):
    named = {"name": "answer", "strict": True, "schema": schema}
    form = {"type": "json_schema", "json_schema": named}
    return {"messages": HELLO, "response_format": form, "max_tokens": 400, **fields}


def choices(result):
    assert result["error"] is None, result["error"]
    return result["response"]["body"]["choices"]


def samples(model, schemas, count, **fields):
    closing = favour(model, 5, '"', "]", "}")
    return [under(s, n=count, temperature=1, logit_bias=closing, **fields) for s in schemas]


def count_valid(schemas, results):
    finished = 0
    for schema, result in zip(schemas, results, strict=True):
        for choice in choices(result):
            if choice["finish_reason"] == "stop":
                validate(schema, choice["message"]["content"])
                finished += 1
    return finished


@pytest.mark.full
def test_a_thousand_samples_over_fifty_schemas(tmp_path):
    model = MINIATURES / "llama"
    requests = samples(model, SCHEMAS, 20, top_k=0, top_p=1)
    finished = count_valid(SCHEMAS, run_batch(tmp_path, model, requests)[0])
    print(f"{finished} of {20 * len(SCHEMAS)} finished, and all of those are valid")
    assert len(SCHEMAS) == 50 and finished >= 900


LAYOUTS = [
    ("llama", None, ["--no-async-scheduling"]),
    ("llama", None, ["--kv-cache-tokens", 256, "--max-model-len", 128]),
    ("llama", None, ["--max-num-seqs", 4, "--max-num-batched-tokens", 4]),
    ("gemma4", None, []),
    ("qwen3_next", None, ["--kv-cache-tokens", 256, "--max-model-len", 128, "--swap-space", 0.1]),
    ("llama", 3, ["--tp", 3]),
    ("llama", 4, ["--tp", 2, "--dp", 2]),
    ("qwen3_moe", 2, ["--dp", 2, "--ep", 2]),
]


@pytest.mark.parametrize(("name", "ranks", "flags"), LAYOUTS)
def test_every_layout(tmp_path, name, ranks, flags):
    model, schemas = MINIATURES / name, SCHEMAS[27:33] + SCHEMAS[40:]
    free = {"prompt": "Once", "max_tokens": 30, "ignore_eos": True, "prompt_logprobs": 0}
    requests = [free, *samples(model, schemas, 2, max_tokens=40), free]
    results, _ = run_batch(tmp_path, model, requests, "--device", "cpu", *flags, ranks=ranks)
    assert count_valid(schemas, results[1:-1]) >= 20
    assert choices(results[0])[0]["finish_reason"] == "length"


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "ranks", "flags"),
    [
        ("llama", None, []),
        ("llama", 2, ["--tp", 2]),
        pytest.param("qwen3_moe", 2, ["--dp", 2, "--ep", 2], marks=pytest.mark.full),
    ],
)
def test_masks_arrive_between_graphs(tmp_path, name, ranks, flags):
    """With four places for masks, the device's are replaced all the time."""
    regexes = [r"[a-f]\d[A-F]-[x-z]", r"é[0-4]{2}[;:]!", r"#[G-K]\d\d"]
    requests = [{"prompt": [5], "structured_outputs": {"regex": regex}} for regex in regexes]
    requests.append({"prompt": [5], "max_tokens": 8, "ignore_eos": True})
    flags = ["--device", "cuda", "--max-num-seqs", 4, "--max-num-batched-tokens", 4, *flags]
    results, _ = run_batch(tmp_path, MINIATURES / name, requests, *flags, ranks=ranks)
    for regex, result in zip(regexes, results, strict=False):
        assert re.fullmatch(regex, choices(result)[0]["text"])
    assert choices(results[-1])[0]["finish_reason"] == "length"


def test_choices_expressions_and_neighbours(tmp_path):
    model = MINIATURES / "llama"
    base = {"prompt": "Once", "max_tokens": 40, "seed": 5}
    words, regex = ["yes", "yes, née", " no"], r"[A-F]{2}-\d{1,3}( 漢)?"
    requests = [
        base | {"logprobs": 1},
        base | {"n": 30, "temperature": 9, "structured_outputs": {"choice": words}},
        base | {"n": 8, "structured_outputs": {"regex": regex}},
        base | {"structured_outputs": {"json": json.dumps(SMALL), "disable_any_whitespace": True}},
        base
        | {"response_format": {"type": "json_object"}, "logit_bias": favour(model, 50, "{", "}")},
        base | {"structured_outputs": {"choice": ["a"]}, "logprobs": 1, "ignore_eos": True},
    ]
    answers = [choices(result) for result in run_batch(tmp_path, model, requests)[0]]
    assert answers[0] == choices(run_batch(tmp_path, model, requests[:1])[0][0])
    assert {choice["text"] for choice in answers[1]} == set(words)
    assert all(re.fullmatch(regex, choice["text"]) for choice in answers[2])
    assert re.fullmatch(r'\{"n":\d+,"ok":(true|false)\}', answers[3][0]["text"])
    assert json.loads(answers[4][0]["text"]) == {}
    assert (answers[5][0]["text"], answers[5][0]["finish_reason"]) == ("a", "length")
    raw = [answers[i][0]["logprobs"]["top_logprobs"][0] for i in (0, 5)]
    assert max(raw[0].values()) == max(raw[1].values())


def model_with_marks(folder, marks, opening):
    """The Llama miniature's shape, with more tokens and a template that ends in `opening`."""
    folder.mkdir()
    for path in (MINIATURES / "llama").glob("*config.json"):
        shutil.copy(path, folder)
    tokenizer = Tokenizer.from_file(str(MINIATURES / "llama" / "tokenizer.json"))
    tokenizer.add_tokens(marks)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"vocab_size": 520}))
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}<|turn|>" + opening)
    return folder


def calls_of(choice):
    calls = [call["function"] for call in choice["message"].get("tool_calls") or []]
    for call in calls:
        validate({"count": SMALL, "rest": {"const": {}}}[call["name"]], call["arguments"])
    return [call["name"] for call in calls]


def check_forced_calls(folder, model, bias, *flags):
    base = {"messages": HELLO, "tools": TOOLS, "n": 12, "logit_bias": bias, "temperature": 2}
    requests = [
        base | {"tool_choice": "required", "parallel_tool_calls": False},
        base | {"tool_choice": {"type": "function", "function": {"name": "count"}}},
        base | {"tool_choice": "required"},
        under(SMALL, **base),
    ]
    one, named, some, either = map(choices, run_batch(folder, model, requests, *flags)[0])
    assert {tuple(calls_of(choice)) for choice in one} == {("count",), ("rest",)}
    assert all(calls_of(choice) == ["count"] for choice in named)
    assert all(calls_of(choice) and not choice["message"]["content"] for choice in some)
    for choice in either:
        if not calls_of(choice):
            validate(SMALL, choice["message"]["content"])


def test_tags_reason_freely_and_then_obey(tmp_path):
    marks = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
    model = model_with_marks(tmp_path / "model", marks, "{{ opening }}")
    bias = favour(model, 100, "<think>") | favour(model, 4, "</think>")
    openings = ["", "<think>\n", "<think>\n\n</think>\n\n"]
    requests = [
        under(SMALL, n=6, logit_bias=bias, chat_template_kwargs={"opening": opening})
        for opening in openings
    ]
    results, _ = run_batch(tmp_path, model, requests, "--load-format", "dummy")
    assert count_valid([SMALL] * 3, results) == 18
    reasoned = [any(c["message"].get("reasoning") for c in choices(r)) for r in results]
    assert reasoned == [True, True, False]
    check_forced_calls(tmp_path, model, favour(model, 9, "</think>"), "--load-format", "dummy")


def test_llamas_calls_can_be_forced(tmp_path):
    model = model_with_marks(tmp_path / "model", ["<|python_tag|>"], "")
    check_forced_calls(tmp_path, model, {}, "--load-format", "dummy")


def test_harmony_reasons_freely_and_then_obeys(tmp_path):
    model = MINIATURES / "gpt_oss"
    bias = favour(model, 6, "<|end|>")
    request = under(SMALL, n=16, temperature=2, logit_bias=bias)
    results, _ = run_batch(tmp_path, model, [request], "--load-format", "dummy")
    assert count_valid([SMALL], results) == 16
    assert any(choice["message"].get("reasoning") for choice in choices(results[0]))
    check_forced_calls(tmp_path, model, favour(model, 30, "<|end|>"), "--load-format", "dummy")


def test_check_compiles_schemas(tmp_path):
    source = write_lines(tmp_path / "in.jsonl", [under(SMALL), under({"items": {"not": {}}})] * 2)
    result = lockstep("check", "--model", MINIATURES / "llama", "-i", source, status=1)
    message = "`response_format`: at #/items: the keyword `not` cannot be enforced"
    assert (result.stdout + result.stderr).count(message) == 2


def test_the_server_constrains_too():
    with serving(MINIATURES / "llama") as server:
        answer = server.ask("/v1/chat/completions", under(SMALL))
    validate(SMALL, answer["choices"][0]["message"]["content"])


@pytest.mark.alone
def test_requests_overtake_a_schema_that_is_being_compiled():
    """In line, about one would get through for each schema."""
    slow = [under({"pattern": "^(a|b)*a(a|b){30}$", "title": title}) for title in "abc"]
    with serving(MINIATURES / "llama") as server, ThreadPoolExecutor(1) as client:
        refusals = [client.submit(server.ask, "/v1/chat/completions", body, 400) for body in slow]
        overtakers = 0
        while not refusals[-1].done():
            server.ask("/v1/completions", {"prompt": "a", "max_tokens": 1})
            overtakers += 1
    assert all("million steps" in refusal.result()["error"]["message"] for refusal in refusals)
    assert overtakers > 4 * len(slow)
