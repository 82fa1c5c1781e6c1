"""Chats with images against transformers with its own processor, at test_models.py's tolerance."""

import json

import numpy as np
import pytest

from tests.checkpoints import edit_config, read_tensors, write_tensors
from tests.harness import lockstep, read_lines, run_batch, write_lines
from tests.launcher.http.servers import serving
from tests.miniatures import vision
from tests.miniatures.vision import FIRST_MARK, seeded_png, turn
from tests.rank.models.test_models import TOLERANCE, check, error_ratios, prompt_span

CHATS = vision.conversations()
DISTINCT_IMAGES = 1 + 3 + 70
LIMITS = ["--max-model-len", 1024, "--kv-cache-tokens", 4096]
NO_PLACEHOLDERS = {str(FIRST_MARK + 2): -100, str(FIRST_MARK + 3): -100}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return {name: vision.write_checkpoint(folder / name, name) for name in vision.FAMILIES}


def references(family):
    return read_lines(vision.REFERENCES / f"{family}.jsonl")


def request(messages, **fields):
    return {
        "messages": messages,
        "max_tokens": 18,
        "temperature": 0,
        "ignore_eos": True,
        "logit_bias": NO_PLACEHOLDERS,
        "logprobs": True,
        "return_token_ids": True,
    } | fields


def generated_logprobs(body):
    return [entry["logprob"] for entry in body["choices"][0]["logprobs"]["content"]]


def answer(body, case):
    """As test_models.ask gives it."""
    assert body["prompt_token_ids"] == case["prompt"]
    scores = zip(body["prompt_logprobs"][1:], case["prompt"][1:], strict=True)
    prompt = [entries[str(token)]["logprob"] for entries, token in scores]
    return body["choices"][0]["token_ids"], prompt + generated_logprobs(body)


def bodies(folder, model, requests, *flags, ranks=None):
    lines, manifest = run_batch(folder, model, requests, *flags, ranks=ranks)
    return [line["response"]["body"] for line in lines], manifest


def ask(folder, model, cases, *flags, ranks=None):
    requests = [request(chat, prompt_logprobs=0) for chat in CHATS[: len(cases)]]
    answers, manifest = bodies(folder, model, requests, *LIMITS, *flags, ranks=ranks)
    return list(map(answer, answers, cases)), manifest


def check_family(folder, models, family, *flags, ranks=None):
    cases = references(family)
    answers, manifest = ask(folder, models[family], cases, *flags, ranks=ranks)
    check(f"{family}, {ranks} ranks, {flags}", cases, answers)
    return manifest


DEVICES = ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.full])]
LAYOUTS = [(1, "weights"), (2, "weights"), (2, "data"), (3, "weights"), (3, "data")]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("ranks", "mode"), LAYOUTS)
def test_layouts(models, ranks, mode, device, tmp_path):
    """Steps have rows to score all the prompts at once, and so the 70 images are in one."""
    flags = ["--device", device, "--mm-encoder-tp-mode", mode, "--max-num-seqs", 1024]
    flags += ["--max-num-batched-tokens", 1024, "--enforce-eager"]
    manifest = check_family(tmp_path, models, "qwen3_vl", *flags, ranks=ranks)
    assert manifest["encoded_images"] == DISTINCT_IMAGES


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", vision.FAMILIES)
def test_chunks_that_end_inside_images(models, family, device, tmp_path):
    """The store holds hardly more than the largest image, so others give way."""
    check_family(tmp_path, models, family, "--device", device, "--max-num-batched-tokens", 23)


@pytest.mark.gpu
def test_a_short_job_on_cuda(models, tmp_path):
    """With graphs, and little enough for the emulator."""
    cases = references("qwen3_vl")[:3]
    flags = ["--device", "cuda", "--mm-encoder-tp-mode", "data", "--max-num-batched-tokens", 40]
    answers, _ = ask(tmp_path, models["qwen3_vl"], cases, *flags, "--max-num-seqs", 4, ranks=2)
    check("cuda", cases, answers)


@pytest.mark.parametrize(
    "flags", [["--ep", 2, "--tp", 1], ["--ep", 2, "--allreduce", "library"]], ids=["dp", "tp"]
)
def test_experts_across_ranks(models, flags, tmp_path):
    check_family(tmp_path, models, "qwen3_vl_moe", *flags, ranks=2)


def test_a_converted_file_has_the_tower_and_the_processor(models, tmp_path):
    lockstep("convert", models["qwen3_vl"], "-o", tmp_path / "model.h5")
    check_family(tmp_path, {"qwen3_vl": tmp_path / "model.h5"}, "qwen3_vl")


def without(ending):
    def edit(folder):
        tensors = read_tensors(folder)
        name = next(name for name in tensors if name.endswith(ending))
        write_tensors(folder, tensors | {name: np.zeros_like(tensors[name])})

    return edit


def with_sections(folder):
    text = json.loads((folder / "config.json").read_text())["text_config"]
    edit_config(folder, text_config=text | {"rope_scaling": {"mrope_section": [64, 0, 0]}})


@pytest.mark.parametrize(
    "edit",
    [without("pos_embed.weight"), without("list.1.linear_fc2.weight"), with_sections],
    ids=["positions", "deepstack", "rotary axes"],
)
def test_leaving_a_step_out_fails(edit, tmp_path):
    model = vision.write_checkpoint(tmp_path / "model", "qwen3_vl")
    edit(model)
    cases = references("qwen3_vl")[:3]
    answers, _ = ask(tmp_path, model, cases)
    assert error_ratios(cases, answers, prompt_span)[0] > TOLERANCE


def gist(body):
    return [(choice["token_ids"], choice["logprobs"]) for choice in body["choices"]]


@pytest.mark.parametrize("family", vision.FAMILIES)
def test_caches_change_no_bit(models, family, tmp_path):
    """Images of one size have the same tokens, and one in two shapes has the same pixels too."""
    grey = [vision.png(w, h, [bytes([90]) * 3 * w] * h) for w, h in [(256, 128), (128, 256)]]
    images = [seeded_png(seed, 256, 128) for seed in range(5)] + grey
    requests = [request([turn(image, words)]) for image in images for words in ("Why?", "Who")]
    requests += [request([turn("A word first. ", *images[:3])], n=2, temperature=1, seed=1)]
    plain, manifest = bodies(tmp_path, models[family], requests, "--no-enable-prefix-caching")
    assert manifest["encoded_images"] == len(images)
    assert len({json.dumps(gist(body)) for body in plain}) == len(requests)

    tight = ["--kv-cache-tokens", 160, "--max-num-batched-tokens", 50]
    for flags in ([], tight):
        cached, manifest = bodies(tmp_path, models[family], requests, *flags)
        assert list(map(gist, cached)) == list(map(gist, plain))
        assert 0 < manifest["tokens"]["cached"] <= 32 * len(images)


def test_deterministic_on_any_ranks(models, tmp_path):
    requests = [request(chat) for chat in CHATS]
    one, two = (
        bodies(tmp_path, models["qwen3_vl"], requests, *LIMITS, "--deterministic", ranks=ranks)[0]
        for ranks in (1, 2)
    )
    assert one == two


@pytest.mark.full
def test_the_encoder_is_timed(models, tmp_path):
    path = tmp_path / "figures.json"
    flags = ["--device", "cpu", "--batch-size", 3, "--json", path]
    lockstep("bench", "encoder", "--model", models["qwen3_vl"], *flags)
    figures = json.loads(path.read_text())
    assert [(row["rows"], row["columns"]) for row in figures["rows"]] == [
        (12, 18),
        (16, 16),
        (16, 16),
    ]
    assert figures["encoder_ms"] > 0 and figures["ceiling_percent"] > 0


def test_serving(models):
    cases = references("qwen3_vl")
    with serving(models["qwen3_vl"], *LIMITS) as server:
        replies = [
            server.ask("/v1/chat/completions", request(chat, prompt_logprobs=0)) for chat in CHATS
        ]
    check("served", cases, list(map(answer, replies, cases)))


@pytest.mark.parametrize(
    "name",
    ["Qwen3-VL-8B-Instruct", pytest.param("Qwen3-VL-235B-A22B-Instruct", marks=pytest.mark.full)],
)
def test_published_configs(name, shared_data, tmp_path):
    model = shared_data / "configs" / name
    lockstep("plan", "--model", model, "--gpu", "h200", "--gpus", 8)
    source = write_lines(tmp_path / "in.jsonl", [{"prompt": [1, 2]}])
    lockstep("check", "--model", model, "-i", source)
