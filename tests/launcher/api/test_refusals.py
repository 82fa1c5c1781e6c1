"""A bad request gets an error that names the cause, and its neighbours get their answers."""

import pytest

from tests.harness import MINIATURES, run_batch

HELLO = {"role": "user", "content": "Hello"}
TOOL = {"type": "function", "function": {"name": "look"}}
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
BAD_CALL = {"type": "function", "function": {"name": "look", "arguments": "{"}}


def completion(**fields):
    return {"prompt": "Hello", "max_tokens": 2, **fields}


def chat(*messages, **fields):
    return {"messages": list(messages) or [HELLO], "max_tokens": 2, **fields}


REFUSED = {
    "missing_field": [({"max_tokens": 2}, "needs a `prompt`")],
    "unknown_field": [
        (completion(temprature=0), "did you mean `temperature`?"),
        (completion(zebra=0), "`zebra` is not a request field"),
        (completion(top_logprobs=1), "`top_logprobs` is a field of /v1/chat/completions"),
        (chat(prompt="Hello"), "`prompt` is a field of /v1/completions"),
    ],
    "invalid_value": [
        ("Hello", 'the body is "Hello"'),
        (completion(prompt=[]), "`prompt` is empty"),
        (completion(prompt="", add_special_tokens=False), "`prompt` is empty"),
        (completion(prompt=7), "`prompt` is 7"),
        (completion(prompt=[4, 515]), "`prompt[1]` is 515"),
        (completion(prompt=[[4], [4, -1]]), "`prompt[1][1]` is -1"),
        (completion(prompt=[4, "a"]), '`prompt[1]` is "a"'),
        (completion(temperature=-0.1), "`temperature` is -0.1"),
        (completion(temperature="é" * 500), "é..., but must be a number"),
        (completion(top_p=0), "`top_p` is 0"),
        (completion(top_p=1.5), "`top_p` is 1.5"),
        (completion(min_p=1.1), "`min_p` is 1.1"),
        (completion(top_k=-2), "`top_k` is -2"),
        (completion(repetition_penalty=0), "`repetition_penalty` is 0"),
        (completion(frequency_penalty=2.5), "`frequency_penalty` is 2.5"),
        (completion(presence_penalty=-3), "`presence_penalty` is -3"),
        (completion(n=0), "`n` is 0"),
        (completion(n=True), "`n` is true"),
        (completion(n=2**32 + 1), "from 1 to 1,024"),
        (completion(n=2, temperature=0), "with temperature 0"),
        (completion(seed=1.5), "`seed` is 1.5"),
        (completion(max_tokens=-1), "`max_tokens` is -1"),
        (completion(max_tokens=0), "unless `echo`"),
        (completion(max_tokens="2"), '`max_tokens` is "2"'),
        (completion(min_tokens=3), "at most `max_tokens`, which is 2"),
        (completion(stop=["a", ""]), "none of them empty"),
        (completion(stop=5), "`stop` is 5"),
        (chat(response_format={"type": "json_schema"}), "`response_format` is"),
        (chat(tool_choice="always"), "`tool_choice` is"),
        (completion(structured_outputs={"choice": []}), "at least one string"),
        (completion(structured_outputs={"json": "{"}), "a string that holds one"),
        (completion(structured_outputs={"regex": "a", "choice": ["b"]}), "keep one"),
        (completion(stop_token_ids=[515]), "`stop_token_ids[0]` is 515"),
        (completion(logit_bias={"515": 1}), 'the key "515"'),
        (completion(logit_bias={"cat": 1}), 'the key "cat"'),
        (completion(logit_bias={"5": 101}), "token 5 is 101"),
        (completion(logprobs=21), "from 0 to 20"),
        (completion(prompt_logprobs=-1), "`prompt_logprobs` is -1"),
        (completion(echo="yes"), "true or false"),
        (completion(truncate_prompt_tokens=0), "`truncate_prompt_tokens` is 0"),
        (chat(top_logprobs=2), "true when `top_logprobs` is set"),
        (chat(logprobs=2), "true or false"),
        ({"messages": []}, "at least one message"),
        (chat("Hello"), 'messages[0]: the message is "Hello"'),
        (chat(HELLO, {"content": "a"}), "messages[1]: `role` is missing"),
        (chat({"role": "user", "contents": "a"}), "`content` is missing"),
        (chat({"role": "user", "content": [{"type": "text"}]}), "`text` is missing"),
        (chat({"role": "assistant", "tool_calls": [BAD_CALL]}), "must be valid JSON"),
        (chat(tools=["look"]), "a list of objects"),
        (chat(chat_template_kwargs=[]), "must be an object"),
        (chat(chat_template_kwargs={"tools": []}), "move that up"),
        (chat(add_generation_prompt=True, continue_final_message=True), "false with"),
    ],
    "unsupported": [
        (completion(stream=True), "`stream` is true"),
        (completion(best_of=3), "`best_of` is 3"),
        (completion(use_beam_search=True), "no beam search"),
        (completion(suffix="end"), "`suffix`"),
        (completion(bad_words=["a"]), "`logit_bias`"),
        (completion(structured_outputs={"grammar": "a"}), "`structured_outputs` has `grammar`"),
        (completion(structured_outputs={"regex": "a"}, min_tokens=1), "`min_tokens` cannot go"),
        (completion(extra_body={"top_k": 1}), "move its members"),
        (completion(guided_regex="a"), "use `structured_outputs`"),
        (chat(tools=[TOOL], tool_choice="required"), "cannot be forced"),
        (chat(tools=[TOOL], tool_choice=TOOL), "cannot be forced"),
        (chat(tools=[TOOL], parallel_tool_calls=False), "`parallel_tool_calls`"),
        (chat({"role": "user", "content": [IMAGE]}), '"image_url"'),
    ],
    "limit_exceeded": [
        (completion(stop=["a"] * 257), "the limit is 256"),
        (completion(stop="a" * 4097), "the limit is 4,096"),
        (completion(stop_token_ids=[4] * 513), "the limit is 512"),
        (completion(logit_bias=dict.fromkeys(range(1025), 1)), "the limit is 1,024"),
        (completion(prompt=["a"] * 17, n=1024), "the limit is 16,384"),
    ],
    "context_length_exceeded": [
        ({"prompt": [4] * 64}, "the prompt has 64 tokens but --max-model-len is 64"),
        (completion(prompt=[4] * 63), "ask for at most 1,"),
        (completion(max_tokens=10**12), "`max_tokens` is"),
        ({"prompt": [4] * 60, "min_tokens": 5}, "`min_tokens` is 5"),
        (completion(prompt="word " * 200_000), "the prompt has 1,000,000 bytes"),
    ],
    "template_error": [(chat({"role": "narrator", "content": "a"}), "unknown role: narrator")],
}
CASES = [(code, body, words) for code, cases in REFUSED.items() for body, words in cases]

PLAIN = completion(seed=1)
HARMLESS = [
    {"model": "any", "user": "me", "metadata": {"a": 1}, "store": True},
    {"stream": False, "best_of": 1, "suffix": "", "bad_words": [], "length_penalty": 1.0},
    {"response_format": {"type": "text"}, "logit_bias": {}, "stop": [], "logprobs": False},
    {"temperature": None, "stop": None, "guided_json": None, "messages": None, "zebra": None},
    {"max_tokens": 2.0, "seed": 1.0, "n": 1.0, "top_k": -1, "top_p": 1},
]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    bodies = [body for _, body, _ in CASES] + [PLAIN] + [PLAIN | extra for extra in HARMLESS]
    lines = [{"body": body} for body in bodies]
    folder = tmp_path_factory.mktemp("refusals")
    return run_batch(folder, MINIATURES / "llama", lines, "--max-model-len", 64)[0]


@pytest.mark.parametrize("index", range(len(CASES)), ids=[words for *_, words in CASES])
def test_refusal_names_its_cause(results, index):
    code, _, words = CASES[index]
    error, response = results[index]["error"], results[index]["response"]
    assert (error["code"], response["status_code"]) == (code, 400)
    assert words in error["message"]
    assert response["body"]["error"]["message"] == error["message"]


def test_harmless_fields_change_nothing(results):
    plain, *others = (line["response"]["body"]["choices"] for line in results[len(CASES) :])
    assert others == [plain] * len(HARMLESS)
