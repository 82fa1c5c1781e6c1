"""LoRA adapters against PEFT, with test_quantised_models.py's tolerances, and their refusals."""

import json

import numpy as np
import pytest

from tests.harness import MINIATURES, lockstep, read_lines, run_batch, write_lines
from tests.launcher.http.servers import serving
from tests.miniatures import adapters
from tests.miniatures.quantised import publish
from tests.rank.models.test_models import TOLERANCE, ask, error_ratios, prompt_span
from tests.rank.models.test_quantised_models import check_against
from tests.rank.test_engine import ONE_AT_A_TIME, TINY_CACHE, bodies, choices, mixed_requests

FULL, GPU = pytest.mark.full, pytest.mark.gpu
LLAMA = MINIATURES / "llama"
NAMES = [None, *adapters.SETTINGS]
QUERY = "base_model.model.model.layers.0.self_attn.q_proj"


def write_all(folder, model):
    """The flag that loads them."""
    for name in adapters.SETTINGS:
        adapters.write_adapter(folder / name, *adapters.make_adapter(model, name))
    return ["--lora-modules", *(f"{name}={folder / name}" for name in adapters.SETTINGS)]


def runs():
    for index, model in enumerate(adapters.MODELS):
        for ranks in (1, 2, 3):
            quick = model == "llama" or ranks == 1 + index % 3
            yield pytest.param(model, ranks, "cpu", marks=[FULL] * (not quick))
            if quick:
                marks = [GPU] + [FULL] * ((model, ranks) != ("llama", 2))
                yield pytest.param(model, ranks, "cuda", marks=marks)
    yield "llama", 8, "cpu"  # some ranks have no heads, and some none of the feed-forward


@pytest.mark.parametrize(("model", "ranks", "device"), list(runs()))
def test_a_mixed_batch_matches_peft(model, ranks, device, tmp_path):
    folder = (
        MINIATURES / model
        if adapters.is_miniature(model)
        else publish("dense", model).write(tmp_path / "model")
    )
    cases = adapters.reference_cases(model)
    flags = [
        *write_all(tmp_path, model),
        "--device",
        device,
        "--max-num-seqs",
        16,
        "--max-num-batched-tokens",
        72,
    ]
    answers = ask(tmp_path, folder, cases, *flags, ranks=ranks)
    for name in NAMES:
        own = [i for i, case in enumerate(cases) if case["adapter"] == name]
        key = "rounded" if "rounded" in cases[0] else "bf16"
        check_against(key, f"{model}, {name}", [cases[i] for i in own], [answers[i] for i in own])


@pytest.mark.parametrize("setting", ["use_rslora", "alpha_pattern", "layers_to_transform"])
def test_a_setting_left_out_is_noticed(setting, tmp_path):
    name = next(name for name, settings in adapters.SETTINGS.items() if setting in settings)
    settings, tensors = adapters.make_adapter("llama", name)
    changed = {"use_rslora": False, "alpha_pattern": {}, "layers_to_transform": 0}
    folder = adapters.write_adapter(
        tmp_path / name, settings | {setting: changed[setting]}, tensors
    )
    cases = [case for case in adapters.reference_cases("llama") if case["adapter"] == name]
    answers = ask(tmp_path, LLAMA, cases, "--lora-modules", f"{name}={folder}", "--device", "cpu")
    assert min(error_ratios(cases, answers, prompt_span)) > TOLERANCE


@pytest.mark.parametrize(("ranks", "flags"), [(None, []), (None, TINY_CACHE), (2, ["--dp", 2])])
def test_adapters_share_no_pages_and_disturb_no_neighbour(ranks, flags, tmp_path):
    requests = [
        request | {"model": name, "max_tokens": 8}
        for request in mixed_requests()[:12]
        for name in NAMES
    ]
    loaded = [*write_all(tmp_path, "llama"), "--device", "cpu"]
    alone, _ = run_batch(tmp_path, LLAMA, requests, *loaded, *ONE_AT_A_TIME)
    mixed, manifest = run_batch(tmp_path, LLAMA, requests, *loaded, *flags, ranks=ranks)
    assert choices(mixed) == choices(alone)
    assert manifest["tokens"]["cached"] > 0
    assert [body["model"] for body in bodies(mixed)[:4]] == [str(LLAMA), *NAMES[1:]]
    plain, _ = run_batch(tmp_path, LLAMA, requests[::4], "--device", "cpu")
    assert choices(plain) == choices(mixed[::4])


def run(folder, requests, *flags, **options):
    source = write_lines(folder / "in.jsonl", requests)
    return lockstep(
        "run", "--model", LLAMA, "-i", source, "-o", folder / "out.jsonl", *flags, **options
    )


def manifest_of(folder):
    return json.loads((folder / "out.jsonl.manifest.json").read_text())


def test_resuming_recomputes_only_what_an_adapter_changes(tmp_path):
    requests = [{"prompt": "A", "model": name} for name in [*NAMES, "smal"]]
    run(tmp_path, requests)
    bare = manifest_of(tmp_path)["memory"]["plan"]["weights"]
    loaded = write_all(tmp_path, "llama")
    run(tmp_path, requests, *loaded)
    assert manifest_of(tmp_path)["requests"]["resumed"] == 1
    assert manifest_of(tmp_path)["memory"]["plan"]["weights"] > bare
    assert read_lines(tmp_path / "out.jsonl")[-1]["error"]["code"] == "model_not_found"

    settings, tensors = adapters.make_adapter("llama", "small")
    tensors[f"{QUERY}.lora_B.weight"][3, 1] += 1
    adapters.write_adapter(tmp_path / "small", settings, tensors)
    run(tmp_path, requests, loaded[0], *reversed(loaded[1:]))
    assert manifest_of(tmp_path)["requests"]["resumed"] == 3
    assert list(manifest_of(tmp_path)["model"]["adapters"]) == NAMES[:0:-1]


def test_the_server_lists_and_runs_them(tmp_path):
    with serving(LLAMA, *write_all(tmp_path, "llama"), "--served-model-name", "base") as server:
        names = [model["id"] for model in server.ask("/v1/models")["data"]]
        assert names == ["base", *NAMES[1:]]
        body = {"prompt": "The quick", "temperature": 0, "logprobs": 0, "max_tokens": 1}
        answers = [server.ask("/v1/completions", body | {"model": name}) for name in names]
        assert [answer["model"] for answer in answers] == names
        assert (
            len({answer["choices"][0]["logprobs"]["token_logprobs"][0] for answer in answers}) == 4
        )
        server.ask("/v1/completions", body | {"model": "other"}, status=400)


def pair(module, rows, columns, rank=5, value=1):
    shapes = {"A": (rank, columns), "B": (rows, rank)}
    return {
        f"base_model.model.{module}.lora_{letter}.weight": np.full(shape, value, np.float32)
        for letter, shape in shapes.items()
    }


FAULTS = [
    ({"use_dora": True}, {}, "use_dora is not supported"),
    ({"modules_to_save": ["lm_head"]}, {}, "modules_to_save is not supported"),
    ({"target_parameters": ["experts.down_proj"]}, {}, "target_parameters is not supported"),
    ({"bias": "all"}, {}, 'bias is "all"'),
    ({"peft_type": "IA3"}, {}, "peft_type is IA3"),
    ({"init_lora_weights": "pissa"}, {}, "changes the base model's weights"),
    ({"rank_pattern": {"(": 5}}, {}, "rank_pattern holds a bad regular expression"),
    ({"r": 4}, {}, "is 5, but adapter_config.json says 4"),
    ({"r": 129}, pair("model.layers.0.mlp.up_proj", 331, 72, 129), "above the limit of 128"),
    ({}, pair("model.layers.0.self_attn.q_proj", 288, 64), "288 x 64, but the model's is 288 x 72"),
    ({}, pair("model.layers.3.self_attn.q_proj", 288, 72), "layers.3.self_attn.q_proj is not one"),
    ({"target_modules": ["lm_head"]}, pair("lm_head", 515, 72), "lm_head is not one of this llama"),
    ({}, pair("model.layers.0.mlp.up_proj", 331, 72, value=np.nan), "values that are not finite"),
    ({}, {f"{QUERY}.lora_B.weight": None}, "q_proj.lora_B.weight is missing"),
    (
        {},
        {"base_model.model.model.embed_tokens.lora_embedding_A": np.ones((5, 515), np.float32)},
        "lora_embedding_A is not supported",
    ),
]


def refusal(folder, *words):
    source = write_lines(folder / "in.jsonl", [{"prompt": "A"}])
    return lockstep(
        "check", "--model", LLAMA, "-i", source, "--lora-modules", *words, status=2
    ).stderr


def test_what_is_not_plain_lora_for_this_model_is_refused_by_name(tmp_path):
    settings, tensors = adapters.make_adapter("llama", "small")
    for changed, replaced, message in FAULTS:
        kept = {name: value for name, value in (tensors | replaced).items() if value is not None}
        folder = adapters.write_adapter(tmp_path / "faulty", settings | changed, kept)
        said = refusal(tmp_path, f"mine={folder}")
        assert "adapter mine" in said
        assert message in said


def test_bad_flags_and_files_are_refused(tmp_path):
    _, small, large, _ = write_all(tmp_path, "llama")
    assert "takes NAME=DIR" in refusal(tmp_path, tmp_path / "small")
    assert "adapter small: the name is given twice" in refusal(tmp_path, small, small)
    assert "adapter none" in refusal(tmp_path, f"none={tmp_path / 'absent'}")
    assert "above the limit of 64" in refusal(tmp_path, large, "--max-lora-rank", 64)
    result = run(tmp_path, [{"prompt": "A"}], "--lora-modules", small, "--deterministic", status=2)
    assert "--deterministic does not cover --lora-modules" in result.stderr
    weights = tmp_path / "small" / "adapter_model.safetensors"
    weights.rename(weights.with_suffix(".bin"))
    assert "is a pickle" in refusal(tmp_path, small)
