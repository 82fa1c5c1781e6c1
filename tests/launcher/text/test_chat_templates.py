"""Published templates, and the choice of a model's template and special tokens."""

import itertools
import json
from pathlib import Path

import jinja2
import pytest

from tests.launcher.text.templating import reference, render, render_all

TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
PROPERTIES = {
    "city": {"type": "string", "description": 'A "city" <名前>'},
    "unit": {"type": "string", "enum": ["c", "f"], "default": "c"},
    "days": {"type": "array", "items": {"type": "integer"}, "nullable": True},
    "stops": {
        "type": "array",
        "items": {"type": "object", "properties": {"x": {"type": "number"}}},
    },
    "area": {"type": "object", "properties": {"r": {"type": "number"}}, "required": ["r"]},
    "either": {"oneOf": [{"type": "string"}, {"type": "boolean", "description": "flag"}]},
    "maybe": {"type": ["string", "null"]},
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["city"]}
TOOLS = [
    {
        "type": "function",
        "function": {"name": name, "description": "Looks up.", "parameters": schema},
    }
    for name, schema in [("weather", PARAMETERS), ("clock", {"type": "object", "properties": {}})]
]
ARGUMENTS = {"city": "Zürich", "days": [1, 2], "area": {"r": 1.5}, "either": True, "maybe": None}


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def calls(*arguments):
    return [
        {"id": f"call{i}", "type": "function", "function": {"name": "weather", "arguments": each}}
        for i, each in enumerate(arguments)
    ]


SYSTEM, USER = say("system", " Be brief.\n"), say("user", "Héllo {{ 世界 }} 🙂 ")
ANSWER, RESULT = say("assistant", "Hi. "), say("tool", '{"t": 3}', tool_call_id="call0")
PARTS = [{"type": "text", "text": "a "}, {"type": "image"}, {"type": "text", "text": "b"}]
CONVERSATIONS = [
    [USER],
    [SYSTEM, USER, ANSWER, USER],
    [USER, USER],
    [USER, say("assistant", "<think>\nhm\n</think>\n\nYes"), USER, ANSWER],
    [USER, say("assistant", "Yes", reasoning_content="hm", thinking="hm")],
    [SYSTEM, USER, say("assistant", "", tool_calls=calls(ARGUMENTS)), RESULT, ANSWER, USER],
    [USER, say("assistant", None, tool_calls=calls(ARGUMENTS, {})), RESULT, RESULT],
    [USER, say("assistant", "Wait", tool_calls=calls(json.dumps(ARGUMENTS))), RESULT],
    [say("system", PARTS[:1]), say("user", PARTS), say("assistant", PARTS[:1])],
]
OPTIONS = [{}, {"enable_thinking": False}, {"enable_thinking": True, "reasoning_effort": "high"}]
PUBLISHED = {
    "diffusion_gemma": True,
    "gemma3": True,
    "gptoss": False,
    "llama3_1": False,
    "qwen2_5": False,
    "qwen3": False,
    "qwen3_6": True,
    "qwen3_vl": True,
}


@pytest.fixture(params=PUBLISHED)
def published(request, shared_data):
    source = (shared_data / "chat-templates" / f"{request.param}.jinja").read_text()
    return source, PUBLISHED[request.param]


def test_published_templates(published):
    source, takes_parts = published
    cases = [
        {"override": source, "messages": messages, "add_generation_prompt": prompt}
        | {"variables": TOKENS | options, **tools}
        for messages, tools, prompt, options in itertools.product(
            CONVERSATIONS, [{}, {"tools": TOOLS}], [False, True], OPTIONS
        )
    ]
    results = render_all(cases)
    for case, result in zip(cases, results, strict=True):
        try:
            expected = reference(**case)
        except (jinja2.TemplateError, TypeError) as error:
            assert "error" in result, case["messages"]
            if type(error) is jinja2.TemplateError:
                assert result["error"].endswith(str(error))
        else:
            assert result.get("text", result.get("error")) == expected
    assert sum("text" in result for result in results) > len(cases) / 2
    assert results[0]["takes_parts"] == takes_parts


def test_long_conversation_from_several_threads(published):
    messages = [say("user", "é" * 500), say("assistant", "word " * 200)] * 500
    case = {"override": published[0], "messages": messages, "variables": TOKENS}
    result = render(**case, threads=3)
    assert result["text"] == reference(**case)
    assert result["disagreements"] == 0


def config(**settings):
    return {"tokenizer_config.json": json.dumps(settings)}


def test_order_of_sources():
    files = config(chat_template="config", model_max_length=10**30)
    assert render(files=files)["text"] == "config"
    files["chat_template.json"] = '\ufeff{"chat_template": "json"}'
    assert render(files=files)["text"] == "json"
    files["chat_template.jinja"] = "\ufeffjinja\r\n"
    assert render(files=files)["text"] == "jinja"
    result = render("override", files=files)
    assert result["text"] == result["source"] == "override"


def test_named_templates():
    named = [{"name": name, "template": name} for name in ["rag", "tool_use", "default"]]
    assert render(files=config(chat_template=named))["text"] == "default"
    result = render(files=config(chat_template=named), tools=TOOLS)
    assert (result["text"], result["source"]) == ("tool_use", "defaulttool_use")
    assert "no default chat template" in render(files=config(chat_template=named[:2]))["error"]


def test_special_tokens_and_variables():
    source = "{{ bos_token }}|{{ eos_token }}|{{ pad_token }}|{{ image }}|{{ documents }}"
    settings = {"bos_token": None, "eos_token": {"content": "E"}}
    settings["extra_special_tokens"] = {"image": "I"}
    older = {"special_tokens_map.json": '{"eos_token": "e", "bos_token": {"content": "b"}}'}
    assert render(source, files=config(**settings) | older)["text"] == "b|e||I|None"
    files = config(**settings, added_tokens_decoder={}) | older
    result = render(source, files=files, variables={"pad_token": "P"}, documents=[{"a": 1}])
    assert (result["text"], result["eos_token"]) == ("|E|P|I|[{'a': 1}]", "E")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "no chat template; give one with --chat-template"),
        (config(chat_template="\n{% do x %}"), "chat template: line 2: the tag 'do'"),
        ({"tokenizer_config.json": "{", "chat_template.jinja": "x"}, "tokenizer_config.json:1"),
    ],
)
def test_unusable_templates_load_and_say_why(files, message):
    result = render(files=files)
    assert not result["usable"]
    assert message in result["error"]


@pytest.mark.parametrize(
    ("printed", "content", "expected"),
    [
        ("m.content", "Once ", "<Once "),
        ("m.content | trim", "Once\u3000 ", "<Once"),
        ("m.content | join(attribute='text')", PARTS[:2], "<a "),
        ("m.content", None, "the last message has no text"),
        ("m.role", "Once", "drops the last message's text"),
    ],
)
def test_continue_final_message(printed, content, expected):
    source = f"{{% for m in messages %}}<{{{{ {printed} }}}}>{{% endfor %}}"
    result = render(source, messages=[say("assistant", content)], continue_final_message=True)
    assert result.get("text") == expected or result["error"].endswith(expected)


@pytest.mark.full
def test_against_transformers_itself(demo_model, published):
    transformers = pytest.importorskip("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(demo_model)
    names = ["tokenizer_config.json", "special_tokens_map.json"]
    files = {name: (Path(demo_model) / name).read_text() for name in names}
    for source, flag in itertools.product(
        [None, published[0].replace("strftime_now(", "(")],
        ["add_generation_prompt", "continue_final_message"],
    ):
        messages, options = [SYSTEM, USER, ANSWER], {"tools": TOOLS, flag: True}
        expected = tokenizer.apply_chat_template(
            messages, chat_template=source, tokenize=False, **options
        )
        assert render(source, files=files, messages=messages, **options)["text"] == expected
