"""Images as requests give them: what they decode to, and what is refused."""

import hashlib
import json
import os
import random
import struct

import pytest

from tests.harness import MINIATURES, driver, execute, lockstep, read_lines, run_batch, write_lines
from tests.miniatures import vision
from tests.miniatures.vision import SAMPLES, data_url, image_part, png, seeded_png, turn

SMALL = seeded_png(0, 64, 64)
JPEG = (SAMPLES / "progressive.jpg").read_bytes()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return vision.write_checkpoint(tmp_path_factory.mktemp("model"), "qwen3_vl")


def load(model, contents):
    urls = "".join(data_url(content) + "\n" for content in contents)
    lines = execute(driver("image"), model, stdin=urls).stdout.splitlines()
    assert len(lines) == len(contents)
    return lines


def sample(name):
    if "." in name:
        return (SAMPLES / name).read_bytes()
    width, height = map(int, name.split("x"))
    return seeded_png(width, width, height)


def test_every_level_is_the_processors(model):
    expected = json.loads((SAMPLES / "expected.json").read_text())
    found = {}
    for name, line in zip(expected, load(model, list(map(sample, expected))), strict=True):
        rows, columns, levels = line.split()
        digest = hashlib.sha256(bytes.fromhex(levels)).hexdigest()[:16]
        found[name] = [int(rows), int(columns), digest]
    assert found == expected


def test_damage_is_survived(model):
    draw = random.Random(0)
    contents = []
    for path in sorted(SAMPLES.glob("*.??g")):
        for _ in range(6):
            content = bytearray(path.read_bytes())
            content[draw.randrange(8, min(len(content), 700))] = draw.randrange(256)
            contents.append(bytes(content[: draw.choice([None, draw.randrange(len(content))])]))
    refused = sum(line.startswith("error the ") for line in load(model, contents))
    assert len(contents) / 2 < refused < len(contents)


def chat(*parts, role="user", **fields):
    return {"messages": [turn(*parts, role=role)], "max_tokens": 2, "temperature": 0} | fields


def claiming_size(jpeg, width, height):
    at = jpeg.index(b"\xff\xc2") + 5
    return jpeg[:at] + struct.pack(">HH", height, width) + jpeg[at + 4 :]


def refusals(folder):
    """Requests, with the code and some of the message that each gets."""
    inside = folder / "media"
    inside.mkdir()
    (folder / "media-too").mkdir()
    (folder / "media-too" / "a.png").write_bytes(SMALL)
    (inside / "link.png").symlink_to(folder / "media-too" / "a.png")
    os.mkfifo(inside / "pipe")
    unreadable = [
        (SMALL[:-200], "PNG image is damaged"),
        (JPEG[:-300], "JPEG image cannot be decoded"),
        (b"", "is empty"),
        (b"GIF89a......", "GIF: convert it"),
        (png(100000, 100000, [b""]), "limit is 134,217,728 pixels"),
        (claiming_size(JPEG, 60000, 60000), "limit is 134,217,728 pixels"),
        (seeded_png(0, 402, 2), "at most 200 times"),
        ("data:image/png;base64,a*b", "not base64"),
        ("data:image/png,abc", "must start as"),
        ("https://images.invalid/cat.png", "downloads nothing: send the image as a data: URL"),
        ("cat.png", "not supported: send the image"),
        ("file://cat.png", "needs a whole path"),
        (f"file://{inside}/../media-too/a.png", "not under --allowed"),
        (f"file://{inside}/%2E%2E/media-too/a.png", "not under --allowed"),
        (f"file://{folder}/media-too/a.png", "not under --allowed"),
        (f"file://{folder}/media-too/absent.png", "not under --allowed"),
        (f"file://{inside}/link.png", "not under --allowed"),
        (f"file://{inside}/absent.png", "No such file"),
        (f"file://{inside}/pipe", "not name a regular file"),
    ]
    large = seeded_png(0, 256, 256)
    low = {"type": "image_url", "image_url": {"url": data_url(SMALL), "detail": "low"}}
    return [(chat("a", image_part(url)), "invalid_image", words) for url, words in unreadable] + [
        (chat(large, large), "context_length_exceeded", "content[1]: the image takes 64 tokens"),
        (chat(large, truncate_prompt_tokens=9), "context_length_exceeded", "cannot cut"),
        (chat(SMALL, "<|image_pad|>"), "invalid_value", "1 image, but the prompt has 2"),
        (chat(SMALL, role="system"), "invalid_value", "put images in user messages"),
        (chat({"type": "image_url", "image_url": 3}), "invalid_value", "`image_url` is 3"),
        (chat(low), "unsupported", "`detail`"),
        (chat({"type": "video_url"}), "unsupported", "video_url"),
    ]


def test_a_bad_image_fails_only_its_own_request(model, tmp_path):
    cases = refusals(tmp_path)
    (tmp_path / "media" / "a cat.png").write_bytes(SMALL)
    (tmp_path / "alias").symlink_to(tmp_path / "media")
    good = [
        chat(SMALL),
        chat(image_part((tmp_path / "media" / "a cat.png").as_uri())),
        chat({"type": "image_url", "image_url": f"file://{tmp_path}/alias/../media/a cat.png"}),
    ]
    flags = ["--allowed-local-media-path", tmp_path / "alias", "--max-model-len", 128]
    lines, _ = run_batch(tmp_path, model, [case[0] for case in cases] + good, *flags)
    for (_, code, words), line in zip(cases, lines, strict=False):
        assert (line["error"]["code"], words in line["error"]["message"]) == (code, True), line
    answers = [line["response"]["body"]["choices"] for line in lines[len(cases) :]]
    assert answers == [answers[0]] * 3

    checked = lockstep(
        "check", "--model", model, "-i", tmp_path / "requests.jsonl", *flags, status=1
    )
    assert f"(3 good, {len(cases)} bad)" in checked.stdout
    assert "images            3\n" in checked.stdout


def test_what_needs_another_flag_or_model(model, tmp_path):
    source = write_lines(tmp_path / "in.jsonl", [chat(image_part(f"file://{SAMPLES}/plain.jpg"))])
    for folder, flags, status, words in [
        (model, [], 1, "name the folder that holds the images with --allowed-local-media-path"),
        (model, ["--allowed-local-media-path", source], 2, "Not a directory"),
        (model, ["--mm-processor-kwargs", '{"fps": 2}'], 2, "fps is not supported"),
        (model, ["--mm-processor-kwargs", '{"max_pixels": 9}'], 2, "more than max_pixels"),
        (MINIATURES / "qwen3", [], 1, "on text alone"),
    ]:
        result = lockstep("check", "--model", folder, "-i", source, *flags, status=status)
        assert words in result.stderr


def test_resuming_sees_a_changed_file_or_size(model, tmp_path):
    for name in "ab":
        (tmp_path / name).write_bytes(seeded_png(ord(name), 128, 128))
    requests = [chat(image_part((tmp_path / name).as_uri())) for name in "ab"] + [chat("text")]
    source, target = write_lines(tmp_path / "in.jsonl", requests), tmp_path / "out.jsonl"

    def run(*flags):
        flags = ["--allowed-local-media-path", tmp_path, *flags]
        lockstep("run", "--model", model, "-i", source, "-o", target, *flags)
        manifest = json.loads((tmp_path / "out.jsonl.manifest.json").read_text())
        tokens = read_lines(target)[0]["response"]["body"]["usage"]["prompt_tokens"]
        return manifest["requests"]["resumed"], tokens

    resumed, tokens = run()
    assert resumed == 0
    (tmp_path / "b").write_bytes(SMALL)
    assert run() == (2, tokens)
    assert run("--mm-processor-kwargs", '{"max_pixels": 4096}') == (1, tokens - 12)
