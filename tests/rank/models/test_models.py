"""Log-probabilities from `lockstep run` against FP32 transformers.

The tolerance is three times the distance between transformers' own BF16 and FP32 runs, in the root
mean square and in the worst token, for prompts (prefill) and for generated tokens (decode).
"""

import functools
import os
import random
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.checkpoints import FAMILIES, copy_miniature, edit_config, read_tensors, write_tensors
from tests.harness import MINIATURES, read_lines, run_batch

TOLERANCE = 3


def ask(folder, model, cases, *flags, ranks=None):
    """For each case: the generated tokens, and the log-probability of all tokens but the first."""
    fields = {"temperature": 0, "ignore_eos": True, "echo": True, "logprobs": 0}
    requests = [
        {"prompt": case["prompt"], "max_tokens": len(case["generated"]), "return_token_ids": True}
        | {"model": case.get("adapter")}
        | fields
        for case in cases
    ]
    limits = ["--max-model-len", 1024, "--kv-cache-tokens", 4096]
    lines, _ = run_batch(folder, model, requests, *limits, *flags, ranks=ranks)
    choices = [line["response"]["body"]["choices"][0] for line in lines]
    return [(choice["token_ids"], choice["logprobs"]["token_logprobs"][1:]) for choice in choices]


def shared_length(ours, theirs):
    pairs = enumerate(zip(ours, theirs, strict=True))
    return next((index for index, (a, b) in pairs if a != b), len(ours))


def error_ratios(cases, answers, span):
    """Our error over transformers' within span(case, tokens), as root mean squares and maxima."""
    ours, theirs = [], []
    for case, (tokens, logprobs) in zip(cases, answers, strict=True):
        assert len(logprobs) == len(case["fp32"])
        part = span(case, tokens)
        ours += list(np.subtract(logprobs, case["fp32"])[part])
        theirs += list(np.subtract(case["bf16"], case["fp32"])[part])
    return [np.linalg.norm(ours, order) / np.linalg.norm(theirs, order) for order in (2, np.inf)]


def prompt_span(case, _tokens):
    return slice(len(case["prompt"]) - 1)


def generated_span(case, tokens):
    """The reference says nothing of what follows a different token."""
    start = len(case["prompt"]) - 1
    return slice(start, start + shared_length(tokens, case["generated"]))


def check(label, cases, answers):
    prefill = error_ratios(cases, answers, prompt_span)
    print(f"\n{label}: prefill error ratio {prefill[0]:.2f} rms, {prefill[1]:.2f} max")
    assert all(ratio <= TOLERANCE for ratio in prefill)

    worst = max(np.abs(np.subtract(case["bf16"], case["fp32"])).max() for case in cases)
    followed = 0
    for case, (tokens, _) in zip(cases, answers, strict=True):
        length = shared_length(tokens, case["generated"])
        assert length == len(tokens) or case["margins"][length] <= TOLERANCE * worst, "no near tie"
        followed += length
    total = sum(len(case["generated"]) for case in cases)
    assert followed >= total / 2
    decode = error_ratios(cases, answers, generated_span)
    print(
        f"{label}: decode error ratio {decode[0]:.2f} rms, {decode[1]:.2f} max,"
        f" over {followed} of {total} tokens"
    )
    assert all(ratio <= TOLERANCE for ratio in decode)


def check_model(folder, model, cases, device, ranks):
    answers = ask(folder, model, cases, "--device", device, ranks=ranks)
    check(f"{Path(model).name}, {ranks} {device} ranks", cases, answers)


def miniature_cases(family):
    return read_lines(MINIATURES / family / "reference.jsonl")


@pytest.mark.parametrize("ranks", [1, 2, 3, 4, 8])
@pytest.mark.parametrize("family", FAMILIES)
def test_miniatures(family, ranks, tmp_path):
    check_model(tmp_path, MINIATURES / family, miniature_cases(family), "cpu", ranks)


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("family", FAMILIES)
def test_miniatures_on_cuda(family, ranks, tmp_path):
    check_model(tmp_path, MINIATURES / family, miniature_cases(family), "cuda", ranks)


def fill(folder, endings, value):
    tensors = read_tensors(folder)
    names = [name for name in tensors if name.endswith(endings)]
    assert names
    write_tensors(folder, tensors | {name: np.full_like(tensors[name], value) for name in names})


def drop_head_norms(folder):
    """Qwen3 without them is a Llama."""
    edit_config(folder, model_type="llama", architectures=["LlamaForCausalLM"])


OMISSIONS = {
    "llama: rotary scaling": functools.partial(edit_config, rope_scaling=None),
    "llama: output bias": functools.partial(fill, endings="o_proj.bias", value=0),
    "llama: feed-forward biases": functools.partial(edit_config, mlp_bias=False),
    "qwen2: window": functools.partial(edit_config, use_sliding_window=False),
    "qwen2: one token of the window": functools.partial(edit_config, sliding_window=20),
    "qwen2: key bias": functools.partial(fill, endings="k_proj.bias", value=0),
    "qwen2: value bias": functools.partial(fill, endings="v_proj.bias", value=0),
    "qwen3: head norms": drop_head_norms,
    "qwen3: key norm weights": functools.partial(fill, endings="k_norm.weight", value=1),
    "qwen3: yarn": functools.partial(edit_config, rope_parameters={"rope_theta": 1e5}),
    "qwen3_moe: renormalisation": functools.partial(edit_config, norm_topk_prob=False),
    "qwen3_moe: the last route": functools.partial(edit_config, num_experts_per_tok=2),
    "qwen3_moe: one expert": functools.partial(fill, endings="experts.6.up_proj.weight", value=0),
}


@pytest.mark.parametrize("omission", OMISSIONS)
def test_a_step_left_out_is_noticed(omission, tmp_path):
    family = omission.split(":")[0]
    model, cases = copy_miniature(family, tmp_path), miniature_cases(family)
    OMISSIONS[omission](model)
    answers = ask(tmp_path, model, cases, "--device", "cpu")
    ratio = max(error_ratios(cases, answers, prompt_span))
    print(f"\n{omission}: error ratio {ratio:.1f}")
    assert ratio > TOLERANCE


def prose_cases(model, device):
    from tokenizers import Tokenizer

    from tests.miniatures.reference import make_reference

    text = (MINIATURES / "corpus.txt").read_text(encoding="utf-8")
    tokens = Tokenizer.from_file(str(Path(model) / "tokenizer.json")).encode(text).ids
    prompts = [tokens[start:end] for start, end in [(0, 5), (70, 87), (100, 164), (170, 203)]]
    return make_reference(model, [*prompts, tokens[20:60], tokens[40:340]], 8, device)


@pytest.fixture(scope="module")
def demo_cases(demo_model):
    return prose_cases(demo_model, "cpu")


@pytest.mark.full
@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
def test_published_weights(ranks, demo_model, demo_cases, tmp_path):
    check_model(tmp_path, demo_model, demo_cases, "cpu", ranks)


@pytest.fixture(scope="module")
def real_layers():
    folder = os.environ.get("LOCKSTEP_REAL_LAYERS")
    if not folder:
        pytest.skip("LOCKSTEP_REAL_LAYERS is not set; see tests/miniatures/cut_real_layers.py")
    return folder, prose_cases(folder, "cuda")


@pytest.fixture(scope="module")
def wide_layers(tmp_path_factory):
    """Two layers at Llama-3.1-8B's widths, which select the kernels that it runs."""
    from safetensors.torch import save_file

    from tests.miniatures.reference import make_reference, seeded_weights

    folder = tmp_path_factory.mktemp("llama-8b-widths")
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        shutil.copy(MINIATURES / "llama" / name, folder)
    sizes = {"vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
    edit_config(folder, num_hidden_layers=2, attention_bias=False, mlp_bias=False, **sizes, **heads)
    save_file(seeded_weights(folder, 0, "cuda"), folder / "model.safetensors", {"format": "pt"})
    draw = random.Random(0)
    prompts = [draw.choices(range(128256), k=length) for length in (2, 9, 16, 33, 70, 150, 600)]
    yield folder, make_reference(folder, prompts, 8, "cuda")
    shutil.rmtree(folder)


@pytest.mark.gpu(real=True)
@pytest.mark.full
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("layers", ["real_layers", "wide_layers"])
def test_full_width_layers_on_cuda(layers, ranks, request, tmp_path):
    model, cases = request.getfixturevalue(layers)
    check_model(tmp_path, model, cases, "cuda", ranks)
