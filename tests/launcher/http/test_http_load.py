"""Many clients, clients that leave or do not read, a full queue, idling and stopping."""

import contextlib
import http.client
import json
import os
import re
import signal
import socket
import struct
import time
from pathlib import Path

import pytest

from tests.harness import MINIATURES, driver
from tests.launcher.batch.jobs import wait_until
from tests.launcher.http.servers import chunks_of, cpu_seconds, serving, wire

MODEL = MINIATURES / "qwen3"
ROUTE = "/v1/completions"
SHORT = {"prompt": "Hello", "max_tokens": 4, "ignore_eos": True, "temperature": 0}
# With one sequence in a step, this takes hours.
ENDLESS = {"prompt": ["Hello"] * 16, "n": 1000, "max_tokens": 200, "ignore_eos": True}


def begin(server, body):
    connection = server.socket()
    connection.sendall(wire(ROUTE, body))
    return connection


def response_on(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return response


def reset(connection):
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    connection.close()


def wait_until_empty(server):
    pages = server.metrics()["cache_pages"]
    server.wait_for(requests_open=0, sequences_running=0, cache_pages_free=pages)


def held_mib(pid):
    """What is resident, but the device's buffers count whole. They ask for huge pages, and so gain
    2 MiB whenever a step happens to reach further into one than any before."""
    pattern = r"(?ms)^Size: +(\d+).*?^Rss: +(\d+).*?^VmFlags:(.*?)$"
    mappings = re.findall(pattern, Path(f"/proc/{pid}/smaps").read_text())
    return sum(int(size if " hg" in flags else rss) for size, rss, flags in mappings) / 1024


def stream_to_a_crowd(server, count, tokens):
    """Every tenth client leaves after its first chunk, and would have had many more."""
    body = {**SHORT, "stream": True, "stream_options": {"include_usage": True}}
    with contextlib.ExitStack() as stack:
        clients = [
            stack.enter_context(begin(server, {**body, "max_tokens": tokens if i % 10 else 200}))
            for i in range(count)
        ]
        for i, leaver in enumerate(clients[::10]):
            assert leaver.recv(1)
            reset(leaver) if i % 2 else leaver.close()
        streams = [chunks_of(response_on(each).read()) for i, each in enumerate(clients) if i % 10]
    assert {stream[-1]["usage"]["completion_tokens"] for stream in streams} == {tokens}
    texts = {"".join(chunk["choices"][0]["text"] for chunk in stream[:-1]) for stream in streams}
    assert texts == {server.ask(ROUTE, {**SHORT, "max_tokens": tokens})["choices"][0]["text"]}
    wait_until_empty(server)


def test_a_thousand_streams_leave_nothing_behind():
    with serving(MODEL, "--device", "cpu", "--kv-cache-tokens", 4096) as server:
        pid = server.process.pid
        descriptors = len(os.listdir(f"/proc/{pid}/fd"))
        # The first crowd makes the code and the threads' heaps resident.
        sizes = [held_mib(pid)]
        for _ in range(2):
            stream_to_a_crowd(server, 1000, tokens=12)
            time.sleep(1.5)
            sizes.append(held_mib(pid))
        print("MiB held:", sizes, "abandoned:", server.metrics()["requests_abandoned_total"])
        wait_until(lambda: len(os.listdir(f"/proc/{pid}/fd")) <= descriptors)
        # A sanitizer keeps freed memory, and looks for leaks itself.
        if "asan" not in Path(f"/proc/{pid}/maps").read_text():
            wait_until(lambda: held_mib(pid) < sizes[1] + 2)


@pytest.fixture(scope="module")
def narrow():
    with serving(MODEL, "--max-num-seqs", 1, "--max-open-requests", 3) as server:
        yield server


@pytest.mark.parametrize("streamed", [False, True])
def test_clients_that_leave_free_their_pages_and_their_places(narrow, streamed):
    before = narrow.metrics()["requests_abandoned_total"]
    with contextlib.ExitStack() as stack:
        for _ in range(3):
            stack.enter_context(begin(narrow, {**ENDLESS, "stream": streamed}))
        narrow.wait_for(requests_open=3, sequences_running=1)
        assert narrow.ask(ROUTE, SHORT, 429)["error"]["code"] == "queue_full"
        narrow.ask("/health")
    wait_until_empty(narrow)
    assert narrow.metrics()["requests_abandoned_total"] == before + 3
    narrow.ask(ROUTE, SHORT)


def test_a_bad_request_does_not_wait_for_the_engine(narrow):
    with begin(narrow, ENDLESS):
        narrow.wait_for(sequences_running=1)
        narrow.ask(ROUTE, {"prompt": []}, 400)
    wait_until_empty(narrow)


def test_a_client_that_does_not_read_stalls_no_one(server):
    # About 8 MB, which is more than the kernel holds for it.
    body = {**SHORT, "temperature": 1, "n": 128, "max_tokens": 64, "logprobs": 20, "stream": True}
    server.wait_for(requests_open=0)
    done = server.metrics()["request_seconds_count"]
    with begin(server, {**body, "return_tokens_as_token_ids": True}) as slow:
        server.wait_for(request_seconds_count=done + 1)
        server.ask(ROUTE, SHORT)
        assert len(chunks_of(response_on(slow).read())) == 128 * 64


def ranks_of(server):
    tasks = Path(f"/proc/{server.process.pid}/task").iterdir()
    return [int(pid) for task in tasks for pid in (task / "children").read_text().split()]


@pytest.mark.full
@pytest.mark.alone
def test_idle_ranks_rest_and_outlast_the_stall_timeout():
    with serving(MODEL, "--stall-timeout", 8, ranks=2) as server:
        expected = server.ask(ROUTE, SHORT)["choices"]
        time.sleep(1)
        before = {pid: cpu_seconds(pid) for pid in ranks_of(server)}
        time.sleep(12)
        shares = [(cpu_seconds(pid) - seconds) / 12 for pid, seconds in before.items()]
        print("shares of a core:", shares)
        assert len(shares) == 2 and max(shares) < 0.03
        assert server.ask(ROUTE, SHORT)["choices"] == expected


@pytest.mark.parametrize("ranks", [None, 2])
def test_sigusr1_answers_what_is_open_and_refuses_the_rest(ranks):
    with serving(MODEL, "--max-num-seqs", 1, "--drain-timeout", 600, ranks=ranks) as server:
        with begin(server, ENDLESS) as blocker:
            server.wait_for(sequences_running=1)
            with begin(server, {**SHORT, "stream": True}) as waiter:
                server.wait_for(requests_open=2)
                server.process.send_signal(signal.SIGUSR1)
                wait_until(lambda: "stopping for SIGUSR1" in server.log())
                wait_until(lambda: server.send("GET", "/health").status == 503)
                assert server.ask(ROUTE, SHORT, 503)["error"]["code"] == "server_stopping"
                blocker.close()
                assert len(chunks_of(response_on(waiter).read())) == 4
        assert server.process.wait(300) == 0, server.log()


@pytest.mark.alone
@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGTERM, signal.SIGINT])
def test_signals_are_heard_after_a_library_has_taken_them(number):
    with serving(MODEL, program=driver("no_model")) as server:
        server.process.send_signal(number)
        assert server.process.wait(20) == 0


def test_what_outlasts_the_drain_is_told_so():
    with serving(MODEL, "--max-num-seqs", 1, "--drain-timeout", 0.1) as server:
        with begin(server, {**ENDLESS, "stream": True}) as streamed:
            response = response_on(streamed)
            with begin(server, SHORT) as whole:
                server.wait_for(requests_open=2)
                server.process.send_signal(signal.SIGUSR1)
                assert chunks_of(response.read())[-1]["error"]["code"] == "server_stopping"
                refusal = response_on(whole)
                assert (refusal.status, set(json.load(refusal))) == (503, {"error"})
        assert server.process.wait(300) == 75
