"""The `openai` package, unmodified, against a server and against the same requests as a batch."""

import openai
import pytest

from tests.harness import MINIATURES, run_batch

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # as the package calls completions

GREEDY = {"model": "mini", "temperature": 0, "max_tokens": 24}
SAMPLED = {"model": "mini", "temperature": 1.5, "seed": 7, "max_tokens": 24}
MESSAGES = [{"role": "user", "content": [{"type": "text", "text": "Grüße, 世界!"}]}]
COMPLETIONS = [
    {"prompt": "The quick brown fox", **GREEDY},
    {"prompt": ["One", "Zwölf Boxkämpfer"], "n": 3, **SAMPLED},
    {"prompt": [[5, 6, 7], [8]], "echo": True, "logprobs": 2, **SAMPLED},
    {"prompt": "Naïve scores", "echo": True, "logprobs": 1, **GREEDY, "max_tokens": 0},
    {"prompt": "Stop soon", "stop": ["e ", "th", "a"], "n": 4, **SAMPLED},
]
CHATS = [
    {"messages": MESSAGES, **GREEDY},
    {"messages": MESSAGES, "n": 2, "logprobs": True, "top_logprobs": 2, **SAMPLED},
    {"messages": MESSAGES, "stop": ["e ", "th", "a"], "n": 4, **SAMPLED},
]


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as opened:
        yield opened


def stream(create, body):
    """The pieces of each choice, and the usage."""
    *chunks, last = create(**body, stream=True, stream_options={"include_usage": True})
    assert last.choices == []
    assert len({(chunk.id, chunk.created, chunk.model) for chunk in [*chunks, last]}) == 1
    pieces = {}
    for chunk in chunks:
        [choice] = chunk.choices
        assert chunk.usage is None
        pieces.setdefault(choice.index, []).append(choice)
    for each in pieces.values():
        assert [piece.finish_reason for piece in each[:-1]] == [None] * (len(each) - 1)
    return [pieces[index] for index in range(len(pieces))], last.usage


def counts(usage):
    return usage.prompt_tokens, usage.completion_tokens, usage.total_tokens


@pytest.mark.parametrize("body", COMPLETIONS)
def test_a_streamed_completion_adds_up_to_the_whole(client, body):
    whole = client.completions.create(**body)
    streams, usage = stream(client.completions.create, body)
    assert counts(usage) == counts(whole.usage)
    for choice, pieces in zip(whole.choices, streams, strict=True):
        assert "".join(piece.text for piece in pieces) == choice.text
        assert pieces[-1].finish_reason == choice.finish_reason
        for name, values in choice.logprobs or []:
            assert [each for piece in pieces for each in getattr(piece.logprobs, name)] == values
    assert "stop" not in body or "stop" in [choice.finish_reason for choice in whole.choices]


@pytest.mark.parametrize("body", CHATS)
def test_a_streamed_chat_adds_up_to_the_whole(client, body):
    whole = client.chat.completions.create(**body)
    streams, usage = stream(client.chat.completions.create, body)
    assert counts(usage) == counts(whole.usage)
    for choice, pieces in zip(whole.choices, streams, strict=True):
        assert pieces[0].delta.role == "assistant"
        assert "".join(piece.delta.content or "" for piece in pieces) == choice.message.content
        assert pieces[-1].finish_reason == choice.finish_reason
        if choice.logprobs:
            tokens = [entry.token for piece in pieces for entry in piece.logprobs.content]
            assert tokens == [entry.token for entry in choice.logprobs.content]


def test_each_token_has_one_chunk(client):
    [pieces], usage = stream(client.completions.create, COMPLETIONS[0])
    assert len(pieces) == usage.completion_tokens == 24


def test_the_server_answers_as_a_batch_does(server, tmp_path):
    bodies = [{**body, "return_token_ids": True} for body in COMPLETIONS + CHATS]
    results, _ = run_batch(tmp_path, MINIATURES / "qwen3", bodies, "--device", "cpu")
    for body, result in zip(bodies, results, strict=True):
        answer = server.ask("/v1/completions" if "prompt" in body else "/v1/chat/completions", body)
        assert answer["choices"] == result["response"]["body"]["choices"]


@pytest.mark.parametrize("streamed", [False, True])
def test_a_refusal_is_the_clients_own_error(client, streamed):
    with pytest.raises(openai.BadRequestError, match="--max-model-len") as caught:
        client.completions.create(model="mini", prompt="x", max_tokens=10**8, stream=streamed)
    assert caught.value.code == "context_length_exceeded"
    assert caught.value.type == "invalid_request_error"


def test_the_model_is_listed(client):
    [model] = client.models.list()
    assert (model.id, model.root) == ("mini", str(MINIATURES / "qwen3"))
