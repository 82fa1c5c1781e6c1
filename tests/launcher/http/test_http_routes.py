"""The routes beside the completions, errors, limits and the key."""

import json

import pytest
from transformers import AutoTokenizer

from tests.harness import MINIATURES, lockstep
from tests.launcher.http.servers import serving, wire

MODEL = MINIATURES / "qwen3"
SHORT = {"prompt": "Hello", "max_tokens": 2}
KEY = "correct-horse"


def test_the_tokenizer_routes_agree_with_transformers(server):
    reference = AutoTokenizer.from_pretrained(MODEL)
    text = "Grüße,\0 世界!<|im_end|>"
    answer = server.ask("/tokenize", {"prompt": text, "add_special_tokens": False})
    assert answer["tokens"] == reference.encode(text, add_special_tokens=False)
    assert answer["count"] == len(answer["tokens"])
    assert server.ask("/detokenize", {"tokens": answer["tokens"]}) == {"prompt": text}
    assert server.ask("/tokenize", {"prompt": ""})["tokens"] == []
    assert server.ask("/detokenize", {"tokens": []}) == {"prompt": ""}

    messages = [{"role": "user", "content": "Hello"}]
    prompt = reference.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    answer = server.ask("/tokenize", {"messages": messages, "return_token_strs": True})
    assert answer["tokens"] == reference.encode(prompt, add_special_tokens=False)
    assert "".join(answer["token_strs"]) == prompt

    settings = server.ask("/tokenizer_info")
    for name in ("eos_token", "bos_token", "chat_template"):
        assert settings[name] == getattr(reference, name)


@pytest.mark.parametrize(
    ("path", "body", "status", "code"),
    [
        ("/v1/embeddings", {}, 404, "unknown_url"),
        ("/v1/completions", None, 405, "method_not_allowed"),
        ("/health", {}, 405, "method_not_allowed"),
        ("/v1/completions", b"", 400, "invalid_json"),
        ("/v1/completions", b'{"prompt": "\xff"}', 400, "invalid_json"),
        pytest.param("/v1/completions", b"[" * 100_000, 400, "invalid_json", id="deep"),
        ("/v1/completions", [1], 400, "invalid_value"),
        ("/v1/completions", {**SHORT, "stream": "yes"}, 400, "invalid_value"),
        ("/v1/completions", {**SHORT, "stream_options": 1}, 400, "invalid_value"),
        ("/v1/chat/completions", SHORT, 400, "unknown_field"),
        ("/tokenize", b"{", 400, "invalid_json"),
        ("/tokenize", 3, 400, "invalid_value"),
        ("/tokenize", {"messages": 3}, 400, "invalid_value"),
        ("/detokenize", {}, 400, "invalid_value"),
        ("/detokenize", {"tokens": [-1]}, 400, "invalid_value"),
    ],
)
def test_errors_have_openais_shape(server, path, body, status, code):
    error = server.ask(path, body, status)["error"]
    assert set(error) == {"message", "type", "param", "code"}
    assert error["code"] == code


def status_of(server, raw):
    with server.socket() as connection:
        connection.sendall(raw)
        return int(connection.makefile("rb").readline().split()[1])


def test_headers_and_bodies_have_limits(server):
    error = server.ask("/v1/completions", b" " * (2**26 + 1), 413)["error"]
    assert "67,108,864" in error["message"]
    assert status_of(server, b"POST /tokenize HTTP/1.1\r\nContent-Length: 999999999\r\n\r\n") == 413
    assert status_of(server, wire("/v1/completions", SHORT, "X: " + "x" * 60_000)) == 200
    assert status_of(server, wire("/v1/completions", SHORT, "X: " + "x" * 2**16)) == 400
    assert status_of(server, b"what\r\n\r\n") == 400


def test_requests_may_follow_each_other_without_waiting(server):
    streamed = wire("/v1/completions", {**SHORT, "stream": True})
    with server.socket() as connection:
        connection.sendall(streamed + b"HEAD /health HTTP/1.1\r\n\r\n")
        connection.sendall(wire("/v1/completions", SHORT, "Connection: close"))
        answers = connection.makefile("rb").read().split(b"HTTP/1.1 200 OK\r\n")[1:]
    assert b"data: [DONE]" in answers[0]
    assert answers[1].endswith(b"\r\n\r\n")
    assert json.loads(answers[2].partition(b"\r\n\r\n")[2])["usage"]["completion_tokens"] == 2


def test_a_stream_in_http_1_0_ends_with_its_connection(server):
    raw = wire("/v1/completions", {**SHORT, "stream": True}, "Connection: keep-alive")
    with server.socket() as connection:
        connection.sendall(raw.replace(b"HTTP/1.1", b"HTTP/1.0"))
        answer = connection.makefile("rb").read()
    assert b"Content-Length" not in answer
    assert answer.endswith(b"data: [DONE]\n\n")


def test_metrics_count_what_was_done(server):
    server.wait_for(requests_open=0)
    before = server.metrics()
    usage = server.ask("/v1/completions", {**SHORT, "ignore_eos": True})["usage"]
    server.ask("/absent", status=404)
    server.wait_for(requests_open=0, generated_tokens_total=before["generated_tokens_total"] + 2)
    gained = {name: value - before.get(name, 0) for name, value in server.metrics().items()}
    assert gained["prompt_tokens_total"] == usage["prompt_tokens"]
    assert gained['responses_total{status="404"}'] == 1
    assert gained["request_seconds_count"] == gained['request_seconds_bucket{le="+Inf"}'] == 1


@pytest.mark.parametrize(
    ("flags", "env"), [(["--api-key", KEY], {}), ([], {"LOCKSTEP_API_KEY": KEY})]
)
def test_the_key_guards_all_but_health(flags, env):
    wrong = [KEY, "Bearer ", f"Bearer {KEY[:-1]}", f"Bearer {KEY * 2}", f"Basic {KEY}"]
    routes = ["/v1/models", "/metrics", "/tokenizer_info", "/absent"]
    posts = ["/v1/completions", "/v1/chat/completions", "/tokenize", "/detokenize"]
    with serving(MODEL, *flags, env=env) as server:
        server.ask("/health")
        for headers in [{}, *({"Authorization": value} for value in wrong)]:
            for path in routes + posts:
                answer = server.ask(path, SHORT if path in posts else None, 401, headers=headers)
                assert KEY[:-1] not in answer["error"]["message"]
        server.ask("/v1/completions", SHORT, headers={"Authorization": f"Bearer {KEY}"})
        assert KEY not in server.log()


def test_a_mistaken_command_does_not_show_the_key():
    for flags in (["--api-key", "a", KEY], [f"--api-kye={KEY}"], ["--apikey", KEY]):
        assert KEY not in lockstep("serve", "--model", MODEL, *flags, status=2).stderr


def test_a_port_in_use_is_refused(server):
    assert server.address[0] == "127.0.0.1"
    result = lockstep("serve", "--model", MODEL, "--port", server.address[1], status=2)
    assert "already in use" in result.stderr
