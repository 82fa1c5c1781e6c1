"""Each field's effect on real answers, against the miniature's references and `tokenizers`."""

import json
import math
import shutil
from collections import Counter

import pytest
from tokenizers import Tokenizer

from tests.harness import MINIATURES, lockstep, read_lines, run_batch

MODEL = MINIATURES / "llama"
BEGIN, END, TURN, END_OF_TURN = range(4)
TEXT = "The café opens at 9."
HELLO = [{"role": "user", "content": "Hello"}]

tokenizer = Tokenizer.from_file(str(MODEL / "tokenizer.json"))
reference = read_lines(MODEL / "reference.jsonl")[0]  # its greedy choices are clear ones
PROMPT, GREEDY = reference["prompt"], reference["generated"]
TOLERANCE = 3 * max(abs(a - b) for a, b in zip(reference["fp32"], reference["bf16"], strict=True))


def encode(text):
    return tokenizer.encode(text, add_special_tokens=False).ids


@pytest.fixture
def ask(tmp_path):
    """Answers bodies, which are greedy and return token ids unless they say otherwise."""

    def ask(*bodies, flags=(), model=MODEL):
        lines = [{"temperature": 0, "return_token_ids": True, **body} for body in bodies]
        results, _ = run_batch(tmp_path, model, lines, *flags)
        assert [result["error"] for result in results] == [None] * len(bodies)
        return [result["response"]["body"] for result in results]

    return ask


def first_choices(responses):
    return [response["choices"][0] for response in responses]


def steps(choice):
    """For each token: its id, and the log-probabilities of the likeliest ids, best first."""
    for token, top in zip(choice["token_ids"], choice["logprobs"]["top_logprobs"], strict=True):
        yield token, {int(name.removeprefix("token_id:")): value for name, value in top.items()}


SCORED = {"prompt": PROMPT, "logprobs": 20, "return_tokens_as_token_ids": True, "ignore_eos": True}


def test_completion_has_openais_shape(ask):
    [response] = ask({"prompt": PROMPT, "return_token_ids": False})
    assert response.pop("id").startswith("cmpl-")
    assert response.pop("created") > 1_700_000_000
    choice = {"index": 0, "text": tokenizer.decode(GREEDY[:16]), "logprobs": None}
    assert response == {
        "object": "text_completion",
        "model": str(MODEL),
        "choices": [{**choice, "finish_reason": "length", "stop_reason": None}],
        "usage": {
            "prompt_tokens": 2,
            "completion_tokens": 16,
            "total_tokens": 18,
            "prompt_tokens_details": {"cached_tokens": 0},
        },
    }


def test_prompts_in_every_form(ask):
    ids = encode(TEXT)
    text, bare, cut, fitted, lists = ask(
        {"prompt": TEXT},
        {"prompt": TEXT, "add_special_tokens": False},
        {"prompt": TEXT, "truncate_prompt_tokens": 3, "echo": True},
        {"prompt": list(range(100)), "truncate_prompt_tokens": -1, "max_tokens": 4},
        {"prompt": [TEXT, PROMPT], "n": 2, "temperature": 1, "top_k": 1, "max_tokens": 3},
        flags=["--max-model-len", 64],
    )
    prompts = [choice["prompt_token_ids"] for choice in first_choices([text, bare, cut, fitted])]
    assert prompts == [[BEGIN, *ids], ids, ids[-3:], list(range(40, 100))]
    assert cut["choices"][0]["text"].startswith(tokenizer.decode(ids[-3:]))
    assert [choice["index"] for choice in lists["choices"]] == [0, 1, 2, 3]
    expected = [text["choices"][0]["token_ids"][:3]] * 2 + [GREEDY[:3]] * 2
    assert [choice["token_ids"] for choice in lists["choices"]] == expected
    assert lists["usage"]["prompt_tokens"] == len(ids) + 1 + len(PROMPT)
    assert lists["usage"]["completion_tokens"] == 12


def test_stops(ask):
    whole = tokenizer.decode(GREEDY)
    stop = tokenizer.decode(GREEDY[6:7])[-1] + tokenizer.decode(GREEDY[7:8])[0]
    assert whole.index(stop) == len(tokenizer.decode(GREEDY[:7])) - 1
    base = {"prompt": PROMPT, "max_tokens": len(GREEDY)}
    responses = ask(
        base | {"stop": ["never", stop]},
        base | {"stop": stop, "include_stop_str_in_output": True},
        base | {"stop": stop, "min_tokens": 8},
        base | {"stop_token_ids": [GREEDY[2]]},
    )
    before = whole[: whole.index(stop)]
    assert [
        (choice["text"], choice["token_ids"], choice["finish_reason"], choice["stop_reason"])
        for choice in first_choices(responses)
    ] == [
        (before, GREEDY[:8], "stop", stop),
        (before + stop, GREEDY[:8], "stop", stop),
        (whole, GREEDY, "length", None),
        (tokenizer.decode(GREEDY[:2]), GREEDY[:3], "stop", GREEDY[2]),
    ]
    used = [response["usage"]["completion_tokens"] for response in responses]
    assert used == [8, 8, len(GREEDY), 3]


def test_end_of_text(ask):
    base = {"prompt": PROMPT, "max_tokens": 5, "logit_bias": {END: 100}}
    ends, waits, goes_on, shows = first_choices(
        ask(
            base,
            base | {"min_tokens": 3},
            base | {"ignore_eos": True},
            base | {"ignore_eos": True, "skip_special_tokens": False},
        )
    )
    assert (ends["token_ids"], ends["text"], ends["finish_reason"]) == ([END], "", "stop")
    assert waits["token_ids"] == [*GREEDY[:3], END]
    assert (goes_on["token_ids"], goes_on["text"]) == ([END] * 5, "")
    assert shows["text"] == "<|end|>" * 5


def test_scoring_as_lm_eval_does(ask):
    tokens = PROMPT + GREEDY[:-1]
    base = {"prompt": [tokens], "echo": True, "logprobs": 1}
    scored, alone, by_id = first_choices(
        ask(
            base | {"max_tokens": 1},
            base | {"max_tokens": 0},
            {"prompt": tokens, "max_tokens": 1, "prompt_logprobs": 1},
        )
    )
    logprobs = scored["logprobs"]
    assert logprobs["tokens"] == [tokenizer.decode([token]) for token in PROMPT + GREEDY]
    assert logprobs["token_logprobs"][0] is logprobs["top_logprobs"][0] is None
    values, tops = logprobs["token_logprobs"][1:], logprobs["top_logprobs"][1:]
    assert values == pytest.approx(reference["fp32"], abs=TOLERANCE)
    greedy = [value == max(top.values()) for value, top in zip(values, tops, strict=True)]
    assert greedy == [False] + [True] * len(GREEDY)

    assert (alone["text"], alone["token_ids"]) == (tokenizer.decode(tokens), [])
    assert alone["logprobs"]["token_logprobs"][1:] == pytest.approx(values[:-1], abs=TOLERANCE)

    first, *maps = by_id["prompt_logprobs"]
    actual = [entries[str(token)] for entries, token in zip(maps, tokens[1:], strict=True)]
    assert first is None and by_id["logprobs"] is None
    assert [entry["logprob"] for entry in actual] == pytest.approx(values[:-1], abs=TOLERANCE)
    assert [entry["rank"] == 1 for entry in actual] == greedy[:-1]
    assert [len(entries) for entries in maps] == [2] + [1] * (len(maps) - 1)


def test_penalties(ask):
    base = SCORED | {"max_tokens": 60}
    *additive, never_again = first_choices(
        ask(
            base | {"frequency_penalty": 0.7},
            base | {"presence_penalty": -1.5},
            base | {"repetition_penalty": 1000},
        )
    )
    for choice, (each, once) in zip(additive, [(0.7, 0), (0, -1.5)], strict=True):
        seen, overruled = Counter(), 0
        for token, top in steps(choice):
            scores = {t: value - each * seen[t] - once * (seen[t] > 0) for t, value in top.items()}
            assert scores[token] == pytest.approx(max(scores.values()), abs=1e-4)
            overruled += top[token] < max(top.values())
            seen[token] += 1
        assert overruled > 0
    used = set(PROMPT)
    for token, top in steps(never_again):
        assert top[token] == max(value for other, value in top.items() if other not in used)
        used.add(token)
    assert len(used) == len(PROMPT) + 60


def test_draws_follow_temperature_and_filters(ask):
    draws = 1000
    base = SCORED | {"max_tokens": 1, "n": draws, "seed": 7, "temperature": 1}
    responses = ask(
        base | {"top_k": 3, "temperature": 2.5},
        base | {"top_p": 0.75},
        base | {"min_p": 0.1},
    )
    _, top = next(steps(responses[0]["choices"][0]))
    chances = {token: math.exp(value) for token, value in top.items()}
    best = max(chances.values())
    kept = [
        {token: chance ** (1 / 2.5) for token, chance in list(chances.items())[:3]},
        {t: p for t, p in chances.items() if sum(q for q in chances.values() if q > p) < 0.75},
        {token: chance for token, chance in chances.items() if chance >= 0.1 * best},
    ]
    for response, weights in zip(responses, kept, strict=True):
        counts = Counter(choice["token_ids"][0] for choice in response["choices"])
        assert counts.keys() == weights.keys() and 1 < len(counts) < len(chances)
        for token, weight in weights.items():
            expected = draws * weight / sum(weights.values())
            assert abs(counts[token] - expected) < 4 * math.sqrt(expected)


def test_seeds(ask):
    def tokens(*bodies, seed):
        base = {"prompt": PROMPT, "temperature": 2, "max_tokens": 6, "ignore_eos": True}
        responses = ask(*(base | body for body in bodies), flags=["--seed", seed])
        return [choice["token_ids"] for response in responses for choice in response["choices"]]

    a, b, five, six = tokens({"custom_id": "a"}, {"custom_id": "b"}, {"seed": 5, "n": 2}, seed=1)
    assert a != b and five != six
    assert tokens({"seed": 6}, {"custom_id": "a", "seed": -1}, seed=1) == [six, a]
    other_five, other_a = tokens({"seed": 5}, {"custom_id": "a"}, seed=2)
    assert other_five == five and other_a != a


def test_flags_are_defaults(ask):
    unset, given = first_choices(
        ask(
            {"prompt": PROMPT, "temperature": None},
            {"prompt": PROMPT, "max_completion_tokens": 2},
            flags=["--temperature", 0, "--max-tokens", 9],
        )
    )
    assert (unset["token_ids"], given["token_ids"]) == (GREEDY[:9], GREEDY[:2])


def test_chat(ask):
    turn = "<|begin|><|turn|>user\nHello<|end_turn|>\n"
    begun = [*HELLO, {"role": "assistant", "content": "The"}]
    plain, same, closed, continued = ask(
        {"messages": HELLO, "ignore_eos": True, "logprobs": True, "top_logprobs": 2},
        {"prompt": encode(turn + "<|turn|>assistant\n"), "ignore_eos": True},
        {"messages": HELLO, "add_generation_prompt": False, "prompt_logprobs": 0},
        {"messages": begun, "continue_final_message": True, "echo": True},
        flags=["--max-model-len", 48],
    )
    [choice] = plain["choices"]
    assert plain["object"] == "chat.completion" and plain["usage"]["total_tokens"] == 48
    assert plain["prompt_token_ids"] == choice["prompt_token_ids"]
    assert choice["prompt_token_ids"] == same["choices"][0]["prompt_token_ids"]
    text = tokenizer.decode(choice["token_ids"])
    assert choice["message"] == {"role": "assistant", "content": text, "refusal": None}
    for token, entry in zip(choice["token_ids"], choice["logprobs"]["content"], strict=True):
        best, second = entry.pop("top_logprobs")
        name = tokenizer.decode([token], skip_special_tokens=False)
        assert entry == best and second["logprob"] <= best["logprob"]
        assert entry["token"] == bytes(entry["bytes"]).decode(errors="replace") == name
    assert closed["prompt_token_ids"] == encode(turn)
    assert len(closed["prompt_logprobs"]) == len(encode(turn))
    assert continued["prompt_token_ids"] == encode(turn + "<|turn|>assistant\nThe")
    [choice] = continued["choices"]
    assert choice["message"]["content"] == "The" + tokenizer.decode(choice["token_ids"])


def test_own_template_gets_tools_and_variables(ask, tmp_path):
    template = tmp_path / "own.jinja"
    template.write_text("{{ tools | tojson }}{{ documents[0].text }}{{ mood }}")
    tools = [{"type": "function", "function": {"name": "look"}}]
    fields = {"documents": [{"text": "a"}], "chat_template_kwargs": {"mood": "calm"}}
    [response] = ask(
        {"messages": HELLO, "max_tokens": 1, "tools": tools, "tool_choice": "auto", **fields},
        flags=["--chat-template", template],
    )
    assert response["prompt_token_ids"] == encode(json.dumps(tools) + "acalm")


def test_cached_tokens_count_prefix_hits(ask):
    body = {"prompt": list(range(4, 304)), "max_tokens": 1}
    responses = ask(body, body, flags=["--max-num-seqs", 1])
    first, second = (r["usage"]["prompt_tokens_details"]["cached_tokens"] for r in responses)
    assert first == 0 and 200 < second < 300


def test_zero_bytes_survive_a_resume(ask, tmp_path):
    [zero] = encode("\0")
    body = {"prompt": "a\0", "echo": True, "logprobs": 1, "max_tokens": 2}
    [choice] = first_choices(ask(body | {"logit_bias": {zero: 100}}))
    assert choice["text"] == "a\0\0\0" and "\0" in choice["logprobs"]["top_logprobs"][-1]
    source, target = tmp_path / "requests.jsonl", tmp_path / "results.jsonl"
    lockstep("run", "--model", MODEL, "-i", source, "-o", target)
    manifest = json.loads((tmp_path / "results.jsonl.manifest.json").read_text())
    assert manifest["requests"]["resumed"] == 1


def test_model_without_a_tokenizer_serves_token_ids(tmp_path):
    model = tmp_path / "bare"
    model.mkdir()
    shutil.copy(MODEL / "config.json", model)
    ids = {"prompt": [4, 5], "max_tokens": 3, "ignore_eos": True, "echo": True, "logprobs": 1}
    bodies = [ids, {"prompt": "a"}, {"messages": HELLO}, ids | {"stop": "a"}]
    (served, *refused), _ = run_batch(tmp_path, model, bodies, "--load-format", "dummy")
    [choice] = served["response"]["body"]["choices"]
    assert choice["text"] == "" and len(choice["token_ids"]) == 3
    assert choice["logprobs"]["tokens"] == [f"token_id:{t}" for t in [4, 5, *choice["token_ids"]]]
    assert all("no tokenizer" in result["error"]["message"] for result in refused)
