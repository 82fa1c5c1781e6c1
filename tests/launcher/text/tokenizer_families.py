"""Small tokenizers with the pipelines of published families, trained on the spot."""

import json
import random

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, processors, trainers
from tokenizers import normalizers as norm
from tokenizers import pre_tokenizers as pre

CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
LEAD = r"[^\r\n\p{L}\p{N}]?"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
LLAMA3 = CONTRACTION + "|" + LEAD + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + SPACES
QWEN = LLAMA3.replace("{1,3}", "")
O200K = "|".join(
    [
        f"{LEAD}{UPPER}*{LOWER}+{CONTRACTION}?",
        f"{LEAD}{UPPER}+{LOWER}*{CONTRACTION}?",
        r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*",
        SPACES,
    ]
)

SAMPLES = [
    "The quick brown fox doesn't jump; it's THEY'LL who've said I'M'ſ 1234567 times, 3.14²½.",
    "def main(argv):\n\tif x->y != 0x1F && camelCaseHTTPServer:\r\n        return a//b  # ok\n\n",
    "今天天气很好，我们去公园散步。 東京タワーへ行きました。 한국어 문장입니다 ١٢٣ שָׁלוֹם नमस्ते ไทย",
    "👨‍👩‍👧‍👦 🇯🇵 👍🏽 ❤️ 🫨 café cafe\u0301 A\u030a\u0323 ﬁ Å \u1112\u1161\u11ab \uac00\u11a7 Мир",
    " \u00a0\u2003\u3000 \u180e \u200b\u2028\x0b\x0c\x1c\x85\ufeff \n \n\n  \t x   ▁▁ \ufffd",
]
ADDED = [
    AddedToken("<s>", special=True, normalized=False),
    AddedToken("</s>", special=True, normalized=False, rstrip=True),
    AddedToken("<mask>", special=True, normalized=False, lstrip=True),
    AddedToken("<think>", normalized=False),
    AddedToken("<think>ing", normalized=False),
    AddedToken("fox", single_word=True, normalized=False),
    AddedToken("re\u0301sume\u0301 x", normalized=True),
    AddedToken("<é>", normalized=False),
]
FRAGMENTS = [token.content for token in ADDED] + ["résumé x", "<thin", "\0", " ", "  ", "\n", "_"]


def random_text(generator, parts):
    def part():
        sample = generator.choice(SAMPLES)
        start = generator.randrange(len(sample))
        return generator.choice(
            [
                sample[start : start + generator.randint(1, 30)],
                sample[start : start + generator.randint(1, 4)],
                sample[start] * generator.randint(1, 9),
                generator.choice(FRAGMENTS),
            ]
        )

    return "".join(part() for _ in range(parts))


def split_then_bytes(*splits):
    return pre.Sequence([*splits, pre.ByteLevel(add_prefix_space=False, use_regex=False)])


def isolate(regex):
    return pre.Split(Regex(regex), "isolated")


def train(pre_tokenizer, normalizer=None, decoder=None, alphabet=(), template=None, **options):
    tokenizer = Tokenizer(models.BPE(**options))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizer
    tokenizer.decoder = decoder
    generator = random.Random(0)
    corpus = [random_text(generator, 8).replace("\0", "") for _ in range(300)]
    trainer = trainers.BpeTrainer(
        vocab_size=900,
        initial_alphabet=list(alphabet),
        limit_alphabet=256 if alphabet else 90,
        special_tokens=["<unk>", "<s>"],
        show_progress=False,
    )
    tokenizer.train_from_iterator(corpus, trainer)
    if options.get("byte_fallback"):
        description = json.loads(tokenizer.to_str())
        vocabulary = description["model"]["vocab"]
        vocabulary |= {f"<0x{byte:02X}>": len(vocabulary) + byte for byte in range(256)}
        tokenizer = Tokenizer.from_str(json.dumps(description))
    tokenizer.add_tokens(ADDED)
    if template:
        marks = [(name, tokenizer.token_to_id(name)) for name in ("<s>", "</s>")]
        around = processors.TemplateProcessing(single=template, special_tokens=marks)
        tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), around])
    return tokenizer


def byte_level(pre_tokenizer, normalizer=None, missing="", **options):
    alphabet = set(pre.ByteLevel.alphabet()) - set(missing)
    return train(pre_tokenizer, normalizer, decoders.ByteLevel(), alphabet, **options)


def sentence_piece(pre_tokenizer, normalizer, strip):
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    decoder = decoders.Sequence([*steps, decoders.Strip(" ", strip, 0)])
    options = {"unk_token": "<unk>", "fuse_unk": True, "byte_fallback": True}
    return train(pre_tokenizer, normalizer, decoder, template="<s> $A", **options)


FAMILIES = {
    "gpt2": lambda: byte_level(pre.ByteLevel(add_prefix_space=True), template="<s> $A </s>"),
    "llama3": lambda: byte_level(
        split_then_bytes(isolate(LLAMA3)), template="<s> $A", ignore_merges=True
    ),
    "qwen": lambda: byte_level(split_then_bytes(isolate(QWEN)), norm.NFC()),
    "o200k": lambda: byte_level(
        split_then_bytes(pre.Split(Regex(O200K), "removed", invert=True)), ignore_merges=True
    ),
    "smollm2": lambda: byte_level(
        pre.Sequence([pre.Digits(True), pre.ByteLevel(add_prefix_space=False)]), missing="Ā"
    ),
    "falcon": lambda: byte_level(
        pre.Sequence([pre.Punctuation("contiguous"), pre.ByteLevel(), pre.Digits(False)]),
        norm.NFKC(),
    ),
    "llama2": lambda: sentence_piece(
        None, norm.Sequence([norm.Prepend("▁"), norm.Replace(" ", "▁")]), strip=1
    ),
    "mistral": lambda: sentence_piece(
        pre.Metaspace(prepend_scheme="first", split=False), None, strip=1
    ),
    "gemma": lambda: sentence_piece(
        pre.Split(" ", "merged_with_previous"), norm.Replace(" ", "▁"), strip=0
    ),
    "metaspace": lambda: train(
        pre.Metaspace(), norm.NFD(), decoders.Metaspace(), unk_token="<unk>", fuse_unk=True
    ),
    "words": lambda: train(pre.WhitespaceSplit(), norm.NFKD(), unk_token="<unk>"),
}
