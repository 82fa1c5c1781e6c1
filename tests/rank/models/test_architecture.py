"""What the families make of config.json."""

import json
import math

import numpy as np
import pytest

from tests.checkpoints import ABSENT, FAMILIES, describe, edit_config, read_tensors, refusal
from tests.harness import MINIATURES

# The totals that the publishers give.
PARAMETERS = {
    "Meta-Llama-3.1-8B": 8_030_261_248,
    "Meta-Llama-3.1-70B": 70_553_706_496,
    "Qwen3-0.6B": 596_049_920,
    "Qwen3-8B": 8_190_735_360,
    "Qwen3-30B-A3B": 30_532_122_624,
    "gpt-oss-20b": 20_914_757_184,
    "gpt-oss-120b": 116_829_156_672,
}

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}


@pytest.fixture
def configured(tmp_path):
    def write(family="llama", **settings):
        (tmp_path / "config.json").write_text(json.dumps({"model_type": family}))
        edit_config(tmp_path, **settings)
        return tmp_path

    return write


def parse(folder):
    model = describe(folder, "no-weights")
    return {key: value for key, value in model.items() if key not in ("assets", "fingerprint")}


def test_published_configs_are_understood(shared_data):
    folders = sorted((shared_data / "configs").iterdir())
    assert PARAMETERS.keys() < {folder.name for folder in folders}
    for folder in folders:
        config = json.loads((folder / "config.json").read_text())
        model = parse(folder)
        assert model["model_type"] == config["model_type"]
        if folder.name in PARAMETERS:
            assert sum(map(math.prod, model["tensors"].values())) == PARAMETERS[folder.name]


@pytest.mark.parametrize("family", FAMILIES)
def test_tensors_are_those_that_transformers_made(family):
    shapes = {name: list(value.shape) for name, value in read_tensors(MINIATURES / family).items()}
    assert parse(MINIATURES / family)["tensors"] == shapes


@pytest.mark.parametrize(
    ("family", "settings", "expected"),
    [
        ("llama", {"num_attention_heads": 64}, {"kv_heads": 64, "head_dim": 64, "width": 11008}),
        ("llama", {"head_dim": None, "hidden_size": 2048.0}, {"head_dim": 64}),
        ("qwen2", {"num_attention_heads": 64}, {"kv_heads": 32, "head_dim": 64}),
        ("qwen2", {"num_attention_heads": 64, "num_key_value_heads": None}, {"kv_heads": 64}),
        ("qwen3", {"num_attention_heads": 64}, {"head_dim": 128, "gate": "silu"}),
        ("llama", {"hidden_act": "gelu"}, {"gate": "gelu"}),
        ("llama", {"hidden_act": "gelu_pytorch_tanh"}, {"gate": "gelu_tanh"}),
        ("llama", {"sliding_window": 9, "quantization_config": None}, {"window": 0}),
    ],
)
def test_defaults(family, settings, expected, configured):
    assert expected.items() <= parse(configured(family, **settings))["layers"][0].items()


@pytest.mark.parametrize(
    ("family", "settings", "biased"),
    [
        ("llama", {}, ""),
        ("llama", {"attention_bias": True}, "q k v o"),
        ("llama", {"mlp_bias": True}, "gate up down"),
        ("qwen2", {"attention_bias": False}, "q k v"),
        ("qwen3", {"mlp_bias": True}, ""),
        ("qwen3", {"attention_bias": True}, "q k v o"),
    ],
)
def test_biases(family, settings, biased, configured):
    names = parse(configured(family, num_hidden_layers=1, **settings))["tensors"]
    found = [name.split(".")[-2] for name in names if name.endswith(".bias")]
    assert found == [f"{part}_proj" for part in biased.split()]


@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
@pytest.mark.parametrize(
    ("settings", "windows"),
    [
        ({}, [0, 9, 9]),
        ({"use_sliding_window": ABSENT}, [0, 0, 0]),
        ({"sliding_window": None}, [0, 0, 0]),
        ({"sliding_window": ABSENT}, [0, 4096, 4096]),
        ({"max_window_layers": ABSENT}, [0, 0, 0]),
        ({"layer_types": ["sliding_attention", "full_attention", "full_attention"]}, [9, 0, 0]),
    ],
)
def test_windows(family, settings, windows, configured):
    sliding = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}
    model = parse(configured(family, num_hidden_layers=3, **sliding | settings))
    assert [layer["window"] for layer in model["layers"]] == windows


@pytest.mark.parametrize(
    ("settings", "experts"),
    [
        ({}, [128, 128, 128, 128]),
        ({"num_experts": 512, "decoder_sparse_step": 2}, [0, 512, 0, 512]),
        ({"num_local_experts": 9, "mlp_only_layers": [0, 2, 77]}, [0, 9, 0, 9]),
        ({"decoder_sparse_step": 2, "mlp_only_layers": [3]}, [0, 128, 0, 0]),
        ({"num_experts": 0, "mlp_only_layers": None}, [0, 0, 0, 0]),
    ],
)
def test_layers_with_experts(settings, experts, configured):
    layers = parse(configured("qwen3_moe", num_hidden_layers=4, **settings))["layers"]
    found = [(x["experts"], x["top_k"], x["width"], x["renormalise"]) for x in layers]
    assert found == [(count, 8, 768, False) if count else (0, 0, 6144, False) for count in experts]


def test_a_mixture_has_its_window_in_every_layer(configured):
    sliding = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}
    model = parse(configured("qwen3_moe", num_hidden_layers=2, **sliding))
    assert [layer["window"] for layer in model["layers"]] == [9, 9]


@pytest.mark.parametrize("scaling", [{}, {"type": "linear", "factor": 2}, LLAMA3, YARN])
def test_old_and_new_spellings_agree(scaling, configured):
    old = parse(configured(rope_theta=5e5, rope_scaling=scaling or None))
    assert old == parse(configured(rope_parameters={"rope_theta": 5e5, **scaling}))
    assert old != parse(configured())


def test_a_config_may_be_saved_on_windows(configured):
    folder = configured("qwen3")
    expected = parse(folder)
    (folder / "config.json").write_bytes(
        b'\xef\xbb\xbf{\r\n"architectures": ["Qwen3ForCausalLM"]\r\n}\r\n'
    )
    assert parse(folder) == parse(folder / "config.json") == expected


def test_rotary_frequencies_follow_their_formulas(configured):
    plain = 5e5 ** -(np.arange(64) / 64)
    turns = plain / (2 * np.pi)
    llama3_kept = np.clip((8192 * turns - 1) / 3, 0, 1)
    # Pairs 24 and 42 bound those that make between 32 turns and one in 32,768 positions.
    yarn_kept = np.clip((42 - np.arange(64)) / (42 - 24), 0, 1)
    for scaling, frequencies, magnitude, positions in [
        (None, plain, 1, 2048),
        ({"type": "linear", "factor": 2}, plain / 2, 1, 4096),
        (LLAMA3, plain * (llama3_kept + (1 - llama3_kept) / 8), 1, 2048),
        (YARN, plain * (yarn_kept + (1 - yarn_kept) / 4), 1 + 0.1 * math.log(4), 131072),
    ]:
        model = parse(configured(rope_theta=5e5, rope_scaling=scaling))
        np.testing.assert_allclose(model["frequencies"], frequencies, rtol=1e-6)
        assert model["magnitude"] == pytest.approx(magnitude)
        assert model["max_positions"] == positions


@pytest.mark.full
@pytest.mark.parametrize("head_dim", [24, 128])
@pytest.mark.parametrize(
    "scaling",
    [
        None,
        {"type": "linear", "factor": 2.5},
        LLAMA3,
        LLAMA3 | {"factor": 32.0},
        YARN,
        YARN | {"truncate": False, "beta_fast": 16.0, "beta_slow": 2.0},
        YARN | {"mscale": 1.0, "mscale_all_dim": 0.7},
        YARN | {"mscale": 1.0, "mscale_all_dim": 0},
        YARN | {"attention_factor": 1.25, "original_max_position_embeddings": 4},
    ],
)
def test_rotary_frequencies_match_transformers(scaling, head_dim, configured):
    from transformers import AutoConfig
    from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

    folder = configured(
        rope_theta=5e5, rope_scaling=scaling, head_dim=head_dim, max_position_embeddings=131072
    )
    rotary = LlamaRotaryEmbedding(AutoConfig.from_pretrained(folder))
    model = parse(folder)
    # torch's vectorised power may be one place off the correctly rounded one.
    np.testing.assert_array_max_ulp(np.float32(model["frequencies"]), rotary.inv_freq.numpy(), 2)
    assert model["magnitude"] == np.float32(rotary.attention_scaling)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"model_type": "mamba"}, "mamba"),
        ({"model_type": ABSENT}, "model_type"),
        ({"architectures": ["Qwen3ForSequenceClassification"]}, "SequenceClassification"),
        ({"architectures": "Qwen3ForCausalLM"}, "architectures must be a list"),
        ({"quantization_config": {"quant_method": "gptq"}}, "gptq"),
        ({"hidden_act": "relu2"}, "relu2"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "rope_scaling.factor"),
        ({"rope_scaling": {"type": "linear", "factor": 1e-37}}, "not finite"),
        ({"rope_scaling": "yarn"}, "rope_scaling must be an object"),
        ({"rope_parameters": {"full_attention": {}}}, "rope_parameters.full_attention"),
        ({"rope_theta": -1}, "rope_theta"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"layer_types": ["linear_attention"] * 32}, "linear_attention"),
        ({"layer_types": ["sliding_attention"] * 32}, "use_sliding_window"),
        ({"layer_types": ["full_attention"]}, "fewer entries"),
        ({"num_key_value_heads": 5}, "not a multiple"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"head_dim": 7}, "head_dim"),
        ({"hidden_size": "4096"}, "hidden_size"),
        ({"hidden_size": 4096.5}, "hidden_size"),
        ({"vocab_size": 10**30}, "vocab_size"),
        ({"num_hidden_layers": 2**31 - 1}, "num_hidden_layers"),
        ({"intermediate_size": -1}, "intermediate_size"),
        ({"tie_word_embeddings": "no"}, "tie_word_embeddings"),
        ({"model_type": "qwen3_moe", "num_experts": 513}, "num_experts must"),
        ({"model_type": "qwen3_moe", "num_experts": 7}, "more than the 7 experts"),
        ({"model_type": "qwen3_moe", "num_experts_per_tok": 17}, "num_experts_per_tok"),
        ({"model_type": "qwen3_moe", "decoder_sparse_step": 0}, "decoder_sparse_step"),
        ({"model_type": "qwen3_moe", "mlp_only_layers": ["0"]}, "mlp_only_layers"),
    ],
)
def test_refusals_name_the_setting(settings, named, configured):
    message = refusal(configured("qwen3", **settings), "no-weights")
    assert "config.json" in message
    assert named in message


@pytest.mark.parametrize("text", ["", "[]", '{"model_type": "llama",'])
def test_a_config_must_be_a_json_object(text, tmp_path):
    (tmp_path / "config.json").write_text(text)
    assert "config.json is not" in refusal(tmp_path, "no-weights")
