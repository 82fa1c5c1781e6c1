"""Prints each request beside its answers: show_answers.py REQUESTS.jsonl RESULTS.jsonl"""

import json
import sys
import textwrap
from typing import Any

Line = dict[str, Any]


def read_lines(path: str) -> list[Line]:
    with open(path, encoding="utf-8") as file:
        return [json.loads(line) for line in file if line.strip()]


def question(request: Line) -> str:
    body = request.get("body", request)
    return str(body["messages"][-1]["content"] if "messages" in body else body["prompt"])


def answers(result: Line) -> list[str]:
    if result["error"]:
        return [f"error: {result['error']['message']}"]
    choices = result["response"]["body"]["choices"]
    texts = [
        choice["text"] if "text" in choice else choice["message"]["content"] for choice in choices
    ]
    return [text or "" for text in texts]  # a model may only have reasoned, or called a tool


def show(marker: str, text: str) -> None:
    """A model may write anything, so control characters are kept from the terminal."""
    printable = "".join(c if c.isprintable() or c in "\n\t" else "?" for c in text.rstrip())
    print(marker, textwrap.indent(printable, "  ").removeprefix("  "))


def main(requests_path: str, results_path: str) -> None:
    for request, result in zip(read_lines(requests_path), read_lines(results_path), strict=True):
        print(f"\n[{result['custom_id']}]")
        show(">", question(request))
        for answer in answers(result):
            show("<", answer)
    print()


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(sys.argv[1], sys.argv[2])
