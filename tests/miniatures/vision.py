"""The miniatures that take images. Their weights are too large to keep, and are made from seeds;
make_vision.py writes their tensors' shapes and their references. Needs only numpy."""

import base64
import json
import re
import shutil
import struct
import zlib

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from tests.harness import MINIATURES, ROOT

REFERENCES = MINIATURES / "vision"
SAMPLES = ROOT / "tests" / "launcher" / "image" / "samples"
MARKS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
FIRST_MARK = 512
EXPERTS = 5

CHAT_TEMPLATE = """\
{%- for message in messages %}
    {{- '<|turn|>' + message.role + '\\n' }}
    {%- if message.content is string %}
        {{- message.content }}
    {%- else %}
        {%- for part in message.content %}
            {%- if part.type == 'text' %}
                {{- part.text }}
            {%- elif message.role != 'system' %}
                {{- '<|vision_start|><|image_pad|><|vision_end|>' }}
            {%- endif %}
        {%- endfor %}
    {%- endif %}
    {{- '<|end_turn|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|turn|>assistant\\n' }}
{%- endif %}
"""

PROCESSOR = {
    "image_processor_type": "Qwen2VLImageProcessorFast",
    "size": {"shortest_edge": 32 * 64, "longest_edge": 256 * 256},
    "patch_size": 16,
    "temporal_patch_size": 2,
    "merge_size": 2,
    "image_mean": [0.5, 0.45, 0.4],
    "image_std": [0.25, 0.3, 0.2],
}

# Two heads of the published size, so that one of three ranks has none.
TOWER = {
    "depth": 4,
    "hidden_size": 144,
    "num_heads": 2,
    "intermediate_size": 200,
    "hidden_act": "gelu_pytorch_tanh",
    "num_position_embeddings": 36,
    "patch_size": 16,
    "temporal_patch_size": 2,
    "spatial_merge_size": 2,
    "out_hidden_size": 88,
}

TEXT = {
    "vocab_size": 523,
    "hidden_size": 88,
    "intermediate_size": 150,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
}

# The class, the text model's settings, and the blocks whose features go deep.
FAMILIES = {
    # The published head size and sections, which the config leaves out.
    "qwen3_vl": ("Qwen3VL", {"head_dim": 128, "rope_theta": 5000.0}, [0, 1, 2]),
    # Experts are stored transposed, as published.
    "qwen3_vl_moe": (
        "Qwen3VLMoe",
        {
            "head_dim": 32,
            "rope_theta": 100.0,
            "rope_scaling": {"rope_type": "default", "mrope_section": [9, 4, 3]},
            "num_experts": EXPERTS,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 72,
        },
        [1, 3],
    ),
    # A quarter of each head turns, and a state passes through the images.
    "qwen3_5": (
        "Qwen3_5",
        {
            "head_dim": 128,
            "rope_parameters": {"rope_theta": 100.0, "mrope_section": [6, 5, 5]},
            "layer_types": ["full_attention", "linear_attention", "full_attention"],
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
            "linear_key_head_dim": 16,
            "linear_value_head_dim": 16,
        },
        [],
    ),
}


def write_json(path, value):
    path.write_text(json.dumps(value) + "\n")


def write_settings(folder, family):
    name, text, taps = FAMILIES[family]
    marks = ["vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id"]
    config = {
        "model_type": family,
        "architectures": [f"{name}ForConditionalGeneration"],
        "text_config": TEXT | text,
        "vision_config": TOWER | {"deepstack_visual_indexes": taps},
        "tie_word_embeddings": False,
        **{mark: FIRST_MARK + index for index, mark in enumerate(marks)},
    }
    write_json(folder / "config.json", config)
    write_json(folder / "preprocessor_config.json", PROCESSOR)
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    shutil.copy(MINIATURES / "qwen3" / "tokenizer_config.json", folder)
    tokenizer = json.loads((MINIATURES / "qwen3" / "tokenizer.json").read_text())
    special = tokenizer["added_tokens"][0]
    tokenizer["added_tokens"] += [
        special | {"id": FIRST_MARK + index, "content": mark} for index, mark in enumerate(MARKS)
    ]
    write_json(folder / "tokenizer.json", tokenizer)


def seeded_tensor(name, shape):
    """Values at which every step matters, as in reference.py."""
    noise = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
    if len(shape) == 1:
        return 1 + 0.3 * noise if name.endswith("weight") else 0.2 * noise
    gains = {"embed_tokens": 6, "pos_embed": 8, "lm_head": 4, "qkv": 1.4, "q_proj": 1.3}
    inputs = shape[-1] if ".experts." in name else np.prod(shape[1:])
    return gains.get(name.split(".")[-2], 1) / np.sqrt(inputs) * noise


def separate_routes(name, tensor):
    """As in reference.py. All image tokens get the same first dimensions from the last merger."""
    random = np.random.RandomState(0)
    spaced = np.linspace(-1.5, 1.5, EXPERTS)
    if name.endswith("embed_tokens.weight"):
        tensor[:, :EXPERTS] = spaced[random.rand(len(tensor), EXPERTS).argsort()]
    elif name.endswith("visual.merger.linear_fc2.bias"):
        tensor[:EXPERTS] = spaced
    elif name.endswith("o_proj.weight") or ("merger" in name and "linear_fc2" in name):
        tensor[:EXPERTS] = 0
    elif name.endswith("experts.down_proj"):
        tensor[:, :EXPERTS] = 0
    elif name.endswith("post_attention_layernorm.weight"):
        tensor[:EXPERTS] = 1
    elif name.endswith("mlp.gate.weight"):
        tensor *= 0.04
        tensor[range(EXPERTS), random.permutation(EXPERTS)] = 1.5


def write_checkpoint(folder, family):
    folder.mkdir(exist_ok=True)
    write_settings(folder, family)
    tensors = {}
    for name, shape in json.loads((REFERENCES / f"{family}.shapes.json").read_text()).items():
        tensor = seeded_tensor(name, shape)
        if "num_experts" in FAMILIES[family][1]:
            separate_routes(name, tensor)
        if family == "qwen3_5" and re.search(
            r"language_model.*(?<!linear_attn\.)norm\.weight", name
        ):
            tensor -= 1  # these norms add 1 to their weights
        published = tensor.swapaxes(1, 2) if ".experts." in name else tensor
        tensors[name] = np.ascontiguousarray(published).astype(ml_dtypes.bfloat16)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def png_chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def png(width, height, rows, depth=8, colour=2):
    """`rows` are the bytes of each."""
    header = struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, 0)
    pixels = zlib.compress(b"".join(b"\0" + bytes(row) for row in rows))
    chunks = [png_chunk(b"IHDR", header), png_chunk(b"IDAT", pixels), png_chunk(b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunks)


def seeded_png(seed, width, height):
    """Squares of 12 pixels, with noise."""
    random = np.random.RandomState(seed)
    squares = random.randint(0, 200, (height // 12 + 1, width // 12 + 1, 3))
    pixels = squares.repeat(12, 0).repeat(12, 1)[:height, :width]
    return png(width, height, (pixels + random.randint(0, 56, pixels.shape)).astype(np.uint8))


def data_url(content):
    return "data:image/png;base64," + base64.b64encode(content).decode()


def image_part(content):
    url = content if isinstance(content, str) else data_url(content)
    return {"type": "image_url", "image_url": {"url": url}}


def turn(*parts, role="user"):
    """A message. Each part is text, the bytes of an image, or as a request has it."""
    makers = {str: lambda text: {"type": "text", "text": text}, bytes: image_part, dict: dict}
    return {"role": role, "content": [makers[type(part)](part) for part in parts]}


def conversations():
    """With 0, 1, 3 and 70 images, and with one that comes again."""
    wide = seeded_png(1, 330, 170)
    many = [seeded_png(10 + i, 20 + 9 * (i % 7), 30 + 11 * (i % 5)) for i in range(70)]
    return [
        [turn("There is no picture in this one.")],
        [turn(wide, "What is this?")],
        [
            turn(
                "Compare ",
                seeded_png(2, 500, 700),
                " with ",
                (SAMPLES / "turned-6.jpg").read_bytes(),
            ),
            {"role": "assistant", "content": "They differ."},
            turn(seeded_png(3, 9, 400), "And this?"),
        ],
        [turn(*many, "Count them.")],
        [turn("Twice:", wide, wide)],
    ]
