"""Starts `lockstep serve` on a free port, and talks to it with the standard library alone."""

import contextlib
import http.client
import json
import os
import resource
import signal
import socket
import subprocess
import tempfile
from pathlib import Path
from urllib.parse import urlsplit

from tests.harness import LOCKSTEP, command
from tests.launcher.batch.jobs import wait_until

PATIENCE = 300  # seconds


class Server:
    def __init__(self, process, folder):
        self.process = process
        self.folder = folder
        self.url = (folder / "url").read_text().strip()
        self.address = urlsplit(self.url).hostname, urlsplit(self.url).port
        self.headers = {}

    def log(self):
        return (self.folder / "log").read_text()

    def connect(self):
        return http.client.HTTPConnection(*self.address, timeout=PATIENCE)

    def socket(self):
        return socket.create_connection(self.address, timeout=PATIENCE)

    def send(self, method, path, body=None, headers=None):
        """The response, whose body is yet to be read. Closing it hangs up."""
        if body is not None and not isinstance(body, bytes):
            body = json.dumps(body).encode()
        connection = self.connect()
        headers = self.headers if headers is None else headers
        connection.request(method, path, body, {"Connection": "close", **headers})
        return connection.getresponse()

    def ask(self, path, body=None, status=200, **options):
        """The JSON that answers a GET, or a POST of `body`."""
        with self.send("GET" if body is None else "POST", path, body, **options) as response:
            answer = json.load(response)
        assert response.status == status, answer
        return answer

    def metrics(self):
        with self.send("GET", "/metrics") as response:
            lines = response.read().decode().splitlines()
        samples = (line.rsplit(" ", 1) for line in lines if not line.startswith("#"))
        return {name.removeprefix("lockstep_"): float(value) for name, value in samples}

    def wait_for(self, **wanted):
        wait_until(lambda: wanted.items() <= self.metrics().items(), PATIENCE)


def cpu_seconds(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def wire(path, body, *headers):
    """A POST as it is sent."""
    text = json.dumps(body).encode()
    head = [f"POST {path} HTTP/1.1", "Host: test", f"Content-Length: {len(text)}", *headers]
    return "\r\n".join([*head, "", ""]).encode() + text


def chunks_of(stream):
    """The JSON chunks of a whole event stream."""
    *events, last, rest = stream.decode().split("\n\n")
    assert (last, rest) == ("data: [DONE]", "")
    assert all(event.startswith("data: ") for event in events)
    return [json.loads(event.removeprefix("data: ")) for event in events]


@contextlib.contextmanager
def serving(model, *flags, ranks=None, env=None, program=LOCKSTEP):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # for the clients' sockets
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        words = ["serve", "--model", model, "--port", 0, "--url-file", folder / "url", *flags]
        with (folder / "log").open("w") as log:
            process = subprocess.Popen(
                command(program, *words, ranks=ranks),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env={**os.environ, **(env or {})},
            )
        try:
            wait_until(lambda: (folder / "url").exists() or process.poll() is not None, 1800)
            assert process.poll() is None, (folder / "log").read_text()
            server = Server(process, folder)
            yield server
            if process.poll() is None and not ranks:
                # A sanitizer gives its findings as the process ends.
                process.send_signal(signal.SIGUSR1)
                assert process.wait(PATIENCE) == 0, server.log()
        finally:
            process.terminate()
            process.wait()
