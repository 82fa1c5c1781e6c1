"""Starts batch jobs on the Llama miniature, and looks at their files."""

import json
import subprocess
import time
from pathlib import Path

from tests.harness import LOCKSTEP, MINIATURES, command, lockstep, read_lines, write_lines

MODEL = MINIATURES / "llama"


def request(name, prompt="The quick brown fox", **fields):
    body = {"prompt": prompt, "max_tokens": 2, "temperature": 0, "ignore_eos": True, **fields}
    return {"custom_id": name, "method": "POST", "url": "/v1/completions", "body": body}


def numbered(count, **fields):
    return [request(f"q{i}", f"Line {i} says", **fields) for i in range(count)]


def answers(results):
    """What must not depend on how a job was run: each id with its text, or its error's code."""
    return [
        (
            line["custom_id"],
            line["error"]["code"]
            if line["error"]
            else [choice["text"] for choice in line["response"]["body"]["choices"]],
        )
        for line in results
    ]


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)


class Job:
    def __init__(self, folder, requests=None, name="out.jsonl"):
        self.input = folder / "in.jsonl"
        self.out = folder / name
        self.partial = Path(f"{self.out}.partial")
        if isinstance(requests, bytes):
            self.input.write_bytes(requests)
        elif requests is not None:
            write_lines(self.input, requests)

    def words(self, *flags):
        return ["run", "--model", MODEL, "-i", self.input, "-o", self.out, *flags]

    def run(self, *flags, **options):
        return lockstep(*self.words(*flags), **options)

    def start(self, *flags, ranks=None, **options):
        words = command(LOCKSTEP, *self.words(*flags), ranks=ranks)
        return subprocess.Popen(words, stderr=subprocess.PIPE, encoding="utf-8", **options)

    def results(self):
        return read_lines(self.out)

    def manifest(self):
        return json.loads(Path(f"{self.out}.manifest.json").read_text())

    def saved(self):
        """How many whole lines the partial file has."""
        try:
            return self.partial.read_bytes().count(b"\n")
        except FileNotFoundError:
            return 0

    def files(self):
        return sorted(path.name for path in self.out.parent.glob(f"{self.out.name}*"))
