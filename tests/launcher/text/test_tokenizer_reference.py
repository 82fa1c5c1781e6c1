"""The tokenizer and the detokenizer against the `tokenizers` library."""

import functools
import itertools
import json
import random
from pathlib import Path

import pytest
from tokenizers import Regex, Tokenizer, models, processors
from tokenizers import normalizers as norm
from tokenizers import pre_tokenizers as pre

from tests.harness import driver, execute
from tests.launcher.text.tokenizer_families import (
    FAMILIES,
    SAMPLES,
    isolate,
    random_text,
    split_then_bytes,
)


@functools.cache
def described(family):
    return FAMILIES[family]().to_str()


@pytest.fixture
def ask(tmp_path):
    def answers(description, requests):
        path = tmp_path / "tokenizer.json"
        path.write_text(description, encoding="utf-8")
        lines = "".join(json.dumps(request) + "\n" for request in requests)
        output = execute(driver("tokenizer"), path, stdin=lines).stdout
        return [json.loads(line) for line in output.splitlines()]

    return answers


def check_encoding(ask, description, texts):
    reference = Tokenizer.from_str(description)
    cases = [{"text": text, "special": index % 2 == 0} for index, text in enumerate(texts)]
    for case, answer in zip(cases, ask(description, cases), strict=True):
        expected = reference.encode(case["text"], add_special_tokens=case["special"]).ids
        same = answer["ids"] == expected  # pytest would take minutes to compare long lists
        assert same, (ascii(case["text"][:300]), answer["ids"][:99], expected[:99])


def check_decoding(ask, description):
    reference = Tokenizer.from_str(description)
    generator = random.Random(2)
    cases = []
    for index in range(600):
        ids = reference.encode(random_text(generator, 3)).ids
        for _ in range(index % 5):
            stray = generator.randrange(reference.get_vocab_size() + 50)
            ids.insert(generator.randint(0, len(ids)), stray)
        cases.append({"ids": ids[index % 3 :], "skip": index % 2 == 0})
    for case, answer in zip(cases, ask(description, cases), strict=True):
        assert "".join(answer["pieces"]) == reference.decode(case["ids"], case["skip"]), case


def mixed_texts(count):
    generator = random.Random(1)
    return ["", "", *SAMPLES, *(random_text(generator, 1 + i % 12) for i in range(count))]


@pytest.mark.parametrize("family", FAMILIES)
def test_ids_match(ask, family):
    long_words = [unit * 700 + "x" for unit in ("a", " ", "\n ", "the", "天气", "\u0301\u0323")]
    check_encoding(ask, described(family), mixed_texts(600) + long_words)


@pytest.mark.parametrize("family", FAMILIES)
def test_pieces_add_up_to_the_whole_decoding(ask, family):
    check_decoding(ask, described(family))


@pytest.mark.parametrize("family", ["llama3", "llama2", "metaspace"])
def test_a_continuation_keeps_its_leading_space(ask, family):
    reference = Tokenizer.from_str(described(family))
    ids = reference.encode("quick brown times\n\nreturn a").ids
    cases = [{"prompt": ids[:cut], "ids": ids[cut:], "skip": True} for cut in range(len(ids))]
    for case, answer in zip(cases, ask(described(family), cases), strict=True):
        assert reference.decode(case["prompt"]) + "".join(answer["pieces"]) == reference.decode(ids)


def test_a_character_is_emitted_with_its_last_byte(ask):
    reference = Tokenizer.from_str(described("qwen"))
    ids = [reference.token_to_id(name) for name in "aâĤ¬â"]
    [answer] = ask(described("qwen"), [{"ids": [*ids, -1]}])
    assert answer["pieces"] == ["a", "", "", "€", "", "", "\ufffd"]


@pytest.mark.parametrize(
    ("family", "name", "raw"),
    [
        ("qwen", "Ġ", b" "),
        ("qwen", "â", b"\xe2"),
        ("qwen", "</s>", b"</s>"),
        ("llama2", "▁", b" "),
        ("llama2", "<0xE2>", b"\xe2"),
        ("llama2", "no such token", b""),
    ],
)
def test_one_token(ask, family, name, raw):
    known = Tokenizer.from_str(described(family)).get_vocab()
    assert ask(described(family), [{"name": name}]) == [
        {"id": known.get(name, -1), "text": raw.decode(errors="replace"), "bytes": list(raw)}
    ]


def test_old_spellings_and_a_byte_order_mark(ask):
    description = json.loads(described("qwen"))
    model = description["model"]
    model["merges"] = ["#version: 0.2", *(" ".join(pair) for pair in model["merges"])]
    del model["type"], model["ignore_merges"]
    cases = [{"text": text} for text in SAMPLES]
    old = ask("\ufeff" + json.dumps(description, indent=1).replace("\n", "\r\n"), cases)
    new = ask(described("qwen"), cases)
    assert [answer["ids"] for answer in old] == [answer["ids"] for answer in new]


def test_ignore_merges_takes_a_word_that_no_merge_makes(ask):
    description = json.loads(described("llama3"))
    description["model"]["merges"] = description["model"]["merges"][:50]
    check_encoding(ask, json.dumps(description), mixed_texts(100))


def test_added_tokens_are_numbered_as_the_reference_does(ask):
    description = json.loads(described("qwen"))
    description["added_tokens"].append(description["added_tokens"][0] | {"content": "<gap>"})
    description["added_tokens"][-1]["id"] = 5000
    check_encoding(ask, json.dumps(description), ["a<gap>b"])


def test_roberta_post_processor(ask):
    tokenizer = Tokenizer.from_str(described("gpt2"))
    tokenizer.post_processor = processors.RobertaProcessing(("<unk>", 0), ("<s>", 1))
    check_encoding(ask, tokenizer.to_str(), SAMPLES)


@pytest.mark.parametrize("seed", range(4))
def test_long_words_with_merges_in_any_order(ask, seed):
    """Merges that no training would give make a window's end matter far to its left."""
    generator = random.Random(seed)
    names = ["".join(name) for n in range(1, 7) for name in itertools.product("ab", repeat=n)]
    merges = [(name[:cut], name[cut:]) for name in names for cut in range(1, len(name))]
    model = models.BPE(
        {name: index for index, name in enumerate(names)}, generator.sample(merges, 300)
    )
    texts = ["".join(generator.choices("ab", [1, bias], k=5000)) for bias in (1, 3, 30, 1000)]
    check_encoding(ask, Tokenizer(model).to_str(), texts)


def test_a_merge_that_ripples_back_through_the_whole_word(ask):
    letters = [chr(0x4E00 + index) for index in range(2001)]
    merges = list(itertools.pairwise(letters))[::-1]
    names = letters + [left + right for left, right in merges]
    model = models.BPE({name: index for index, name in enumerate(names)}, merges)
    check_encoding(ask, Tokenizer(model).to_str(), ["".join(letters), "".join(letters[:-1])])


@pytest.mark.parametrize("invert", [False, True])
@pytest.mark.parametrize(
    "behavior", ["isolated", "removed", "merged_with_previous", "merged_with_next", "contiguous"]
)
def test_split_behaviors(ask, behavior, invert):
    tokenizer = Tokenizer.from_str(described("gpt2"))
    tokenizer.pre_tokenizer = split_then_bytes(pre.Split(Regex(r"[\se]"), behavior, invert))
    check_encoding(ask, tokenizer.to_str(), mixed_texts(60))


@pytest.mark.parametrize(
    "regex",
    [r"(?=(\d{3})+(?!\d))", r"\s+$|^.", r"\p{Han}+", r"[]\u0061-\x{65}]\h{,2}", r"[^\S\n]\w|\v"],
)
def test_regex_dialect(ask, regex):
    tokenizer = Tokenizer.from_str(described("gpt2"))
    tokenizer.pre_tokenizer = split_then_bytes(isolate(regex))
    check_encoding(ask, tokenizer.to_str(), mixed_texts(60))


def transparent(normalizer=None, pre_tokenizer=None):
    """A tokenizer whose ids are the bytes of what the pipeline leaves."""
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizer
    return tokenizer.to_str()


def every_character(pattern="{}"):
    points = itertools.chain(range(0xD800), range(0xE000, 0x33500), range(0xE0000, 0xE0200))
    texts = [pattern.format(chr(point)) for point in points]
    return ["".join(texts[start : start + 64]) for start in range(0, len(texts), 64)]


@pytest.mark.parametrize("category", [r"\s", r"\p{Lu}", r"\p{Ll}", r"\p{L}", r"\p{M}", r"\p{N}"])
def test_categories_of_every_character(ask, category):
    keep = pre.Split(Regex(category), "removed", invert=True)
    check_encoding(ask, transparent(pre_tokenizer=keep), every_character())


@pytest.mark.parametrize(
    ("form", "pattern"),
    [
        (norm.NFC, "{}"),
        pytest.param(norm.NFC, "a\u0345{}\u0301", marks=pytest.mark.full),
        pytest.param(norm.NFKC, "\uac00{}", marks=pytest.mark.full),
        pytest.param(norm.NFKD, "{}\u0334", marks=pytest.mark.full),
    ],
)
def test_normal_forms_of_every_character(ask, form, pattern):
    check_encoding(ask, transparent(form()), every_character(pattern))


@pytest.mark.parametrize(
    ("key", "change", "named"),
    [
        ("model", {"type": "Unigram"}, 'model: the type "Unigram" is not supported'),
        ("model", {"dropout": 0.1}, "dropout"),
        ("model", {"end_of_word_suffix": "</w>"}, "end_of_word_suffix"),
        ("model", {"merges": [["a", "zzz"]]}, 'merge 1: "zzz" is not in the vocabulary'),
        ("model", {"merges": [7]}, "merge 1: it is not a pair"),
        ("model", {"vocab": {"a": -1}}, 'the id of "a"'),
        ("normalizer", {"type": "Precompiled"}, 'normalizer: the type "Precompiled"'),
        ("pre_tokenizer", {"pretokenizers": [{"type": "UnicodeScripts"}]}, "UnicodeScripts"),
        ("pre_tokenizer", {"type": "Split", "pattern": {"Regex": "(a"}}, "expression (a: missing"),
        ("pre_tokenizer", {"type": "Split", "pattern": {"Regex": "[a&&b]"}}, "&&"),
        ("pre_tokenizer", {"type": "Split", "pattern": {"Regex": "a{1,3}+"}}, "{n,m}+"),
        ("post_processor", {"type": "Novel"}, 'post_processor: the type "Novel"'),
        ("decoder", {"type": "CTC"}, 'decoder: the type "CTC"'),
        ("decoder", {"type": "Strip", "content": " ", "start": 1}, "after Fuse"),
    ],
)
def test_what_is_refused_is_named(tmp_path, key, change, named):
    description = json.loads(described("qwen"))
    description[key] = (description[key] or {}) | change
    path = tmp_path / "tokenizer.json"
    path.write_text(json.dumps(description))
    assert named in execute(driver("tokenizer"), path, status=2).stderr


@pytest.mark.full
@pytest.mark.parametrize("family", ["qwen", "o200k", "llama2"])
@pytest.mark.parametrize("unit", [" ", "a", "A", "\u0301\u0323", "<thin"])
def test_time_is_linear(ask, family, unit):
    repeats = 10_000_000 // len(unit.encode())
    cases = [{"text": unit * count + "."} for count in (repeats // 20, repeats)]
    short, long = ask(described(family), cases)
    assert "error" not in long
    assert long["seconds"] < 3 * 20 * short["seconds"]


def check_published(ask, path):
    description = path.read_text(encoding="utf-8")
    check_encoding(ask, description, mixed_texts(3000) + every_character("a{} "))
    check_decoding(ask, description)


@pytest.mark.full
def test_the_demo_models_tokenizer(ask, demo_model):
    check_published(ask, Path(demo_model) / "tokenizer.json")


@pytest.mark.full
def test_the_tokenizer_of_gpt2(ask):
    hub = pytest.importorskip("huggingface_hub")
    try:
        path = hub.hf_hub_download("openai-community/gpt2", "tokenizer.json")
    except OSError as error:
        pytest.skip(f"GPT-2's tokenizer cannot be had: {error}")
    check_published(ask, Path(path))
