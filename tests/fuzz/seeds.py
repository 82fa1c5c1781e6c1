"""Writes each fuzzer's first inputs, and a dictionary of the words that its parser knows."""

import gzip
import json
import re
import struct
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
MINIATURES = ROOT / "tests/miniatures"
NUMBERS = ["-1", "0.5", "1e-38", "1e38", "1e308", "65536", "268435456", "2147483647", "4294967296"]
NUMBERS += ["9223372036854775807", "null", "true", "[]", "{}", "\\u0000", "\\ud83d"]


def dump(value):
    return json.dumps(value, ensure_ascii=False).encode()


def safetensors():
    header = {
        "__metadata__": {"format": "pt"},
        "a": {"dtype": "BF16", "shape": [4, 8], "data_offsets": [0, 64]},
        "b": {"dtype": "F32", "shape": [16], "data_offsets": [64, 128]},
        "c": {"dtype": "F16", "shape": [2, 2, 8], "data_offsets": [128, 192]},
        "d": {"dtype": "I64", "shape": [8], "data_offsets": [192, 256]},
    }
    return [dump(header), struct.pack("<Q", len(dump(header))) + dump(header) + bytes(256)]


def model_file():
    keys = ("path", "dtype", "rows", "columns", "vector", "column_block", "offset")
    datasets = [
        ("tensors/w", "BF16", 6, 10, False, 4, 8192),
        ("assets/config.json", "U8", 1, 40, True, 0, 12288),
    ]
    index = dump({"dummy": False, "datasets": [dict(zip(keys, d, strict=True)) for d in datasets]})
    return [index, index + bytes(73)]


def tokenizer():
    def sequence(key, *parts):
        return {"type": "Sequence", key: list(parts)}

    def replace(old, new):
        return {"type": "Replace", "pattern": {"String": old}, "content": new}

    words = ["<unk>", "<s>", "</s>", "a", "b", "ab", "abab", "▁", "Ġ", "<0xC3>", "<0xA9>"]
    model = {"type": "BPE", "vocab": {word: i for i, word in enumerate(words)}}
    model |= {"merges": [["a", "b"], ["ab", "ab"]], "unk_token": "<unk>", "ignore_merges": False}
    added = {"special": True, "lstrip": True, "rstrip": False, "single_word": False}
    common = {"added_tokens": [{"id": 1, "content": "<s>", "normalized": False, **added}]}
    common["post_processor"] = {
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}],
        "special_tokens": {"<s>": {"ids": [1]}},
    }
    level = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}
    split = {"type": "Split", "pattern": {"Regex": r"\p{L}+|\s+(?!\S)"}, "behavior": "Isolated"}
    digits = {"type": "Digits", "individual_digits": True}
    space = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": True}
    strip = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
    prepend = {"type": "Prepend", "prepend": "▁"}
    joining = [replace("▁", " "), {"type": "ByteFallback"}, {"type": "Fuse"}, strip]
    kinds = [
        {
            "normalizer": {"type": "NFC"},
            "pre_tokenizer": sequence("pretokenizers", split, digits, level),
            "decoder": level,
        },
        {
            "normalizer": sequence("normalizers", prepend, replace(" ", "▁")),
            "decoder": sequence("decoders", *joining),
            "model": model | {"byte_fallback": True, "fuse_unk": True},
        },
        {"pre_tokenizer": space, "decoder": space},
    ]
    return [dump({"model": model, **common, **kind}) + "\0 ab é<s>".encode() for kind in kinds]


def config():
    configs = [json.loads(path.read_text()) for path in sorted(MINIATURES.glob("*/config.json"))]
    yarn = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 64}
    yarn |= {"beta_fast": 32, "beta_slow": 1, "mscale": 1, "mscale_all_dim": 1}
    for scaling in (yarn, {"rope_type": "linear", "factor": 2}):
        configs.append(configs[0] | {"rope_parameters": None, "rope_scaling": scaling})
    return [dump(each) for each in configs]


def requests():
    sampling = {"temperature": 0.5, "top_k": 3, "top_p": 0.9, "min_p": 0.1, "seed": 1, "n": 2}
    limits = {"max_tokens": 4, "min_tokens": 1, "stop": ["a"], "stop_token_ids": [3]}
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "é"}]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "2", "tool_call_id": "c"},
    ]
    lines = [
        {"custom_id": 7, "method": "POST", "url": "/v1/completions", "body": {"prompt": "a b"}},
        {"prompt": [[1, 2], [3]], "echo": True, "logprobs": 2, "logit_bias": {"5": 1}, **limits},
        {"prompt": "a", "structured_outputs": {"json": {"type": "null"}}},
        {"messages": messages, "response_format": {"type": "json_object"}, "tool_choice": "auto"},
        {"messages": messages, "chat_template_kwargs": {"enable_thinking": False}, **sampling},
    ]
    plain = b"\n".join(dump(line) for line in lines)
    pretty = json.dumps(lines[:2], indent=1).replace("\n", "\r\n")
    forms = [pretty.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-32-be")]
    return [*map(dump, lines), plain, gzip.compress(plain, mtime=0), *forms]


def jinja():
    return [path.read_bytes() for path in MINIATURES.glob("*/*.jinja")]


def grammar():
    text = {"type": "string", "minLength": 1, "maxLength": 3}
    number = {"minimum": -1.5, "exclusiveMaximum": 20, "multipleOf": 0.5}
    members = {"properties": {"a": text, "b": {"$ref": "#"}}, "required": ["a"], "maxProperties": 3}
    schemas = [
        members | {"patternProperties": {"^x": number}, "propertyNames": {"maxLength": 2}},
        {"prefixItems": [{"format": "ipv4"}], "items": {"$ref": "#/prefixItems/0"}, "minItems": 2},
        {"oneOf": [text, number | {"type": "integer"}], "allOf": [{"pattern": "a+"}]},
        {"items": {"enum": ["a", 1, 1.0]}, "uniqueItems": True, "maxItems": 2},
        {"anyOf": [{"enum": [1, "a", [2], {"b": None}]}, {"const": True}]},
    ]
    return [*map(dump, schemas), rb"^(?!b)(?<n>a|[^\d-f]{2,3}?|\u00e9\x41)*.$"]


def image():
    return [path.read_bytes() for path in ROOT.glob("tests/launcher/image/samples/*.??g")]


def write_dictionary(path, sources):
    text = "".join(file.read_text() for pattern in sources for file in ROOT.glob(pattern))
    words = {*re.findall(r'"(\w{2,40})"', text), *NUMBERS}
    path.write_text("".join(json.dumps(word) + "\n" for word in sorted(words)))


FUZZERS = {
    safetensors: ["weights/safetensors.c"],
    model_file: ["weights/model_format.c"],
    tokenizer: ["launcher/text/tokenizer.c", "launcher/text/tokens/*.c"],
    config: ["rank/models/*.c"],
    requests: ["launcher/api/*.c", "launcher/batch/envelope.c"],
    grammar: ["launcher/grammar/keywords.c", "launcher/grammar/json_strings.c"],
    image: ["launcher/image/*.c"],
    jinja: ["launcher/text/jinja/*.c"],
}

if __name__ == "__main__":
    for seeds, sources in FUZZERS.items():
        folder = Path(sys.argv[1]) / seeds.__name__
        folder.mkdir(parents=True, exist_ok=True)
        for number, seed in enumerate(seeds()):
            (folder / f"seed-{number}").write_bytes(seed)
        write_dictionary(folder.with_suffix(".dict"), sources)
