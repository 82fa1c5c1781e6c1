"""With --deterministic, a result line is the same bytes however its job was run."""

import itertools
import json
import random
import re
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.checkpoints import copy_miniature, edit_config
from tests.harness import EMULATED, MINIATURES, lockstep, read_lines, write_lines
from tests.launcher.http.servers import serving
from tests.miniatures import vision
from tests.miniatures.quantised import publish
from tests.rank.models import test_images as images
from tests.rank.models import test_quantised_models as quantised
from tests.rank.models.test_models import ask, check, miniature_cases
from tests.rank.test_engine import EXTRAS, tokens

FULL, GPU = pytest.mark.full, pytest.mark.gpu
LENGTH = ["--max-model-len", 160]
MOST_TOKENS = 24 if EMULATED else 256  # the emulator is slow to start on every step size

# Ranks, tp and ep. The first few, which are all that a short test reaches, differ most.
DENSE_LAYOUTS = [(8, 8, 0), (4, 2, 0), (4, 4, 0), (1, 1, 0), (2, 2, 0), (3, 1, 0), (8, 4, 0)]
EXPERT_LAYOUTS = [(8, 8, 0), (4, 2, 2), (2, 2, 0), (8, 1, 8), (4, 4, 4), (2, 1, 1), (6, 2, 0)]

CONSTRAINED = {"structured_outputs": {"regex": "[a-z ]{9,40}"}, "ignore_eos": False, "n": 2}

CHOICES = [
    [["--kv-cache-tokens", 176], ["--kv-cache-tokens", 4096]],
    [["--max-num-seqs", count] for count in (3, 8, 32)],
    [["--max-num-batched-tokens", count] for count in (7, 17, MOST_TOKENS)],
    [["--enable-prefix-caching"], ["--no-enable-prefix-caching"]],
    [["--async-scheduling"], ["--no-async-scheduling"]],
    [["--enforce-eager"], []],
    [["--allreduce", path] for path in ("one-shot", "two-shot", "library", "auto")],
    [["--fuse-allreduce"], ["--no-fuse-allreduce"]],
    [["--all2all", path] for path in ("peer", "library")],
    [["--swap-space", gibibytes] for gibibytes in (0, 0.01)],
]


@dataclass
class Variation:
    ranks: int | None = None
    flags: tuple = ()
    threads: int = 1
    shuffled: bool = False  # and among other requests
    resumed: bool = False


def variations(layouts, seed):
    """Each setting goes through all its values in a seeded order, and then in another."""
    generator = random.Random(seed)

    def deal(values):
        while True:
            yield from generator.sample(values, len(values))

    settings = zip(*map(deal, CHOICES), strict=True)
    jobs = zip(deal([1, 2, 3]), deal([False, True]), deal([False, True]), strict=True)
    for (ranks, tp, ep), chosen, job in zip(itertools.cycle(layouts), settings, jobs, strict=False):
        flags = ("--tp", tp, *(["--ep", ep] if ep else []), *itertools.chain(*chosen))
        yield Variation(ranks, flags, *job)


def make_requests(count, longest, new_tokens, seed=0):
    """They share prefixes, have no seeds, and show log-probabilities."""
    generator = random.Random(seed)
    prefix = tokens(generator, longest // 2)
    requests = []
    for i, fields in zip(range(count), itertools.cycle([*EXTRAS, CONSTRAINED]), strict=False):
        prompt = prefix[: len(prefix) * (i % 3) // 2]
        prompt += tokens(generator, generator.randint(1, longest // 2))
        body = {"prompt": prompt, "max_tokens": new_tokens, "ignore_eos": True, "logprobs": 2}
        body |= {"return_tokens_as_token_ids": True, "return_token_ids": True}
        requests.append({"custom_id": f"{seed}-{i}", "body": body | fields})
    return requests


class Subject:
    """A model and its requests."""

    def __init__(self, folder, model, requests, *flags):
        self.source, self.out = folder / "in.jsonl", folder / "out.jsonl"
        self.words = ["run", "--model", model, "-i", self.source, "-o", self.out, *flags]
        self.requests = requests
        self.manifests = []

    def run(self, requests, *flags, **options):
        write_lines(self.source, requests)
        lockstep(*self.words, *LENGTH, *flags, **options)
        self.manifests.append(json.loads(Path(f"{self.out}.manifest.json").read_text()))
        assert self.manifests[-1]["requests"]["failed"] == 0
        lines = self.out.read_bytes().splitlines()
        return {request["custom_id"]: line for request, line in zip(requests, lines, strict=True)}

    def answer(self, variation):
        """The requests' lines, in their first order."""
        self.out.unlink(missing_ok=True)
        requests = self.requests
        if variation.resumed:
            self.run(requests[1::4], "--max-num-seqs", 1, "--max-num-batched-tokens", 8)
        if variation.shuffled:
            requests = requests + make_requests(2, 20, 3, seed=1)
            random.Random(variation.ranks).shuffle(requests)
        threads = {"OMP_NUM_THREADS": str(variation.threads)}
        lines = self.run(requests, *variation.flags, ranks=variation.ranks, env=threads)
        return [lines[request["custom_id"]] for request in self.requests]

    def check(self, layouts, count, seed):
        expected = self.answer(
            Variation(flags=("--max-num-seqs", 4, "--max-num-batched-tokens", MOST_TOKENS))
        )
        for variation in itertools.islice(variations(layouts, seed), count):
            assert self.answer(variation) == expected, variation

    def total(self, *path):
        counts = self.manifests
        for name in path:
            counts = [count[name] for count in counts]
        return sum(counts)


def prepare(name, folder):
    """The model, its flags and its layouts, for "family" or "base:scheme[:cache]"."""
    base, *formats = name.split(":")
    model, flags = MINIATURES / base, []
    if formats:
        checkpoint = publish(base, formats[0])
        model, flags = checkpoint.write(folder / "model"), list(checkpoint.flags)
        flags += ["--kv-cache-dtype", formats[1]] if formats[1:] else []
    has_experts = re.search(r'experts": [1-9]', (Path(model) / "config.json").read_text())
    return model, flags, EXPERT_LAYOUTS if has_experts else DENSE_LAYOUTS


def subject_of(name, folder, device, *flags):
    model, own_flags, layouts = prepare(name, folder)
    small = ":" in name or device == "cuda"
    requests = make_requests(9, 70, 5) if small else make_requests(16, 120, 24)
    if EMULATED:
        requests, layouts = make_requests(3, 40, 5), layouts[1:]
    return Subject(folder, model, requests, "--device", device, *own_flags, *flags), layouts


@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])
def test_every_variation(name, tmp_path):
    subject, layouts = subject_of(name, tmp_path, "cpu", "--deterministic")
    subject.check(layouts, len(layouts), seed=name)
    assert subject.total("preemptions") > 0
    assert subject.total("tokens", "cached") > 0
    assert subject.total("requests", "resumed") > 0
    for path in ("one_shot", "two_shot", "library"):
        assert subject.total("collectives", path) > 0
    assert (subject.total("collectives", "all2all") > 0) == (layouts is EXPERT_LAYOUTS)


# One for each way that the engine keeps weights, scales activations and caches keys.
FORMATS = [
    "dense:modelopt-fp8",
    "dense:compressed-fp8-channel",
    "dense:fp8-block",
    "dense:awq:nvfp4",
    "dense:compressed-int4",
    "dense:modelopt-nvfp4",
    "moe:modelopt-fp8",
    "moe:compressed-fp8-channel:fp8",
    "moe:fp8-block",
    "moe:awq",
]
QUICK = ["gpt_oss_mxfp4", "dense:compressed-fp8-channel", "dense:fp8-block"]
FAMILIES = ["qwen2", "qwen3", "qwen3_next", "qwen3_5", "gpt_oss", "gpt_oss_mxfp4"]
FAMILIES += ["gemma4", "gemma4_moe", "gemma4_small"]
OTHERS = [*FAMILIES, *FORMATS]


@pytest.mark.parametrize(
    ("name", "device"),
    [pytest.param(name, "cpu", marks=[FULL] * (name not in QUICK)) for name in OTHERS]
    + [pytest.param(name, "cuda", marks=GPU) for name in ["llama", "qwen3_moe"]]
    + [pytest.param(name, "cuda", marks=[GPU, FULL]) for name in OTHERS],
)
def test_families_and_formats(name, device, tmp_path):
    subject, layouts = subject_of(name, tmp_path, device, "--deterministic")
    subject.check(layouts, 1 if EMULATED else 2, seed=name)


@FULL
@pytest.mark.parametrize("family", vision.FAMILIES)
def test_images(family, tmp_path):
    pictures = [vision.seeded_png(seed, 64, 32 * (2 + seed)) for seed in range(3)]
    chats = [[vision.turn("Look.", *pictures[i:j])] for i, j in [(0, 1), (0, 2), (1, 3), (0, 0)]]
    requests = [
        {"custom_id": str(i), "body": images.request(chat, max_tokens=6)}
        for i, chat in enumerate(chats)
    ]
    model = vision.write_checkpoint(tmp_path / family, family)
    subject = Subject(tmp_path, model, requests, "--device", "cpu", "--deterministic")
    subject.check(DENSE_LAYOUTS, 3, seed=family)


@FULL
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=GPU(real=True))])
def test_a_layer_of_llama_8b(device, tmp_path):
    model = copy_miniature("llama", tmp_path)
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
    edit_config(model, num_hidden_layers=1, hidden_size=4096, intermediate_size=14336, **heads)
    requests = make_requests(3, 40, 3) if device == "cpu" else make_requests(24, 120, 24)
    flags = ["--device", device, "--load-format", "dummy", "--deterministic"]
    Subject(tmp_path, model, requests, *flags).check(DENSE_LAYOUTS, 3, seed=8)


@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])
def test_answers_differ_without_the_flag(name, tmp_path):
    """And not only in their ids and times."""
    subject, layouts = subject_of(name, tmp_path, "cpu")

    def choices(variation):
        lines = subject.answer(variation)
        return [json.loads(line)["response"]["body"]["choices"] for line in lines]

    assert choices(next(variations(layouts, seed=name))) != choices(Variation())


@pytest.mark.parametrize(
    ("family", "device"),
    [(family, "cpu") for family in ("llama", "qwen3_moe", "gpt_oss_mxfp4")]
    + [pytest.param(family, "cuda", marks=[GPU, FULL]) for family in ("llama", "qwen3_moe")],
)
def test_accuracy_is_kept(family, device, tmp_path):
    cases = miniature_cases(family)
    flags = [
        "--device",
        device,
        "--deterministic",
        "--max-num-seqs",
        2,
        "--max-num-batched-tokens",
        MOST_TOKENS,
    ]
    check(f"{family}, deterministic", cases, ask(tmp_path, MINIATURES / family, cases, *flags))


@pytest.mark.parametrize("base", ["dense", "moe"])
@pytest.mark.parametrize("scheme", quantised.FORMATS)
def test_quantised_accuracy_is_kept(scheme, base, tmp_path):
    cases, answers = quantised.run(tmp_path, scheme, base, "cpu", "--deterministic")
    key = quantised.reference_key(scheme, cases)
    quantised.check_against(key, f"{scheme}, {base}, deterministic", cases, answers)


def run(folder, requests, *flags, model="llama", out="out.jsonl", **options):
    source = write_lines(folder / "in.jsonl", requests)
    files = ["--model", MINIATURES / model, "-i", source, "-o", folder / out]
    return lockstep("run", *files, "--device", "cpu", *flags, **options)


def test_the_file_tells_nothing_of_the_day_or_the_zone(tmp_path):
    template = tmp_path / "dated.jinja"
    template.write_text("{{ strftime_now('%d %b %Y %H:%M:%S') }} {{ messages[0].content }}")
    chat = {"messages": [{"role": "user", "content": "When?"}], "max_tokens": 4}
    requests = [chat | {"return_token_ids": True}, {"prompt": []}]
    requests += [{"prompt": "01 Jan 2025 12:00:00 When?", "add_special_tokens": False}]
    requests[-1]["return_token_ids"] = True
    files = set()
    for zone in ("EAST-14", "WEST+12"):
        flags = ["--deterministic", "--overwrite", "--chat-template", template]
        run(tmp_path, requests, *flags, env={"TZ": zone})
        files.add((tmp_path / "out.jsonl").read_bytes())
    assert len(files) == 1
    dated, _, spelled = (line["response"]["body"] for line in read_lines(tmp_path / "out.jsonl"))
    assert dated["created"] == 0
    assert dated["prompt_token_ids"] == spelled["choices"][0]["prompt_token_ids"]


def test_merged_shards_are_the_whole_file(tmp_path):
    requests = make_requests(9, 40, 5)
    for shard in (0, 1):
        run(tmp_path, requests, "--deterministic", "--shard", f"{shard}/2", out=f"{shard}.jsonl")
    lockstep("merge", "-o", tmp_path / "merged.jsonl", tmp_path / "0.jsonl", tmp_path / "1.jsonl")
    run(tmp_path, requests, "--deterministic", ranks=2)
    assert (tmp_path / "merged.jsonl").read_bytes() == (tmp_path / "out.jsonl").read_bytes()


def test_the_server_answers_as_a_batch_does(tmp_path):
    requests = [request["body"] | {"seed": 5} for request in make_requests(4, 40, 5)]
    run(tmp_path, requests, "--deterministic")
    with serving(MINIATURES / "llama", "--device", "cpu", "--deterministic", ranks=2) as server:
        for request, line in zip(requests, read_lines(tmp_path / "out.jsonl"), strict=True):
            expected = line["response"]["body"]
            assert server.ask("/v1/completions", request) | {"id": expected["id"]} == expected


def test_seeds_come_from_the_flag_and_the_id(tmp_path):
    def texts(seed):
        run(tmp_path, [{"prompt": "A"}] * 2, "--deterministic", "--overwrite", "--seed", seed)
        lines = read_lines(tmp_path / "out.jsonl")
        return {line["response"]["body"]["choices"][0]["text"] for line in lines}

    assert len(texts(1) | texts(2)) == 4


def test_a_small_cache_cuts_no_request(tmp_path):
    chat = {"messages": [{"role": "user", "content": "Hello"}]}
    requests = [chat | {"max_tokens": 2}, chat, {"prompt": [5] * 99, "truncate_prompt_tokens": -1}]
    run(tmp_path, requests, "--deterministic", "--kv-cache-tokens", 64)
    whole, *cut = (line["error"] for line in read_lines(tmp_path / "out.jsonl"))
    assert whole is None
    assert all("--deterministic does not allow" in error["message"] for error in cut)


def test_other_answers_are_not_resumed(tmp_path):
    run(tmp_path, [{"prompt": "A"}])
    assert "--deterministic" in run(tmp_path, [{"prompt": "A"}], "--deterministic", status=2).stderr


@pytest.mark.parametrize(
    ("model", "ranks", "flags", "message"),
    [
        ("llama", 3, [], "which 3 ranks cannot share; give --tp 1, 2, 4 or 8"),
        ("qwen3_moe", 3, ["--tp", 1, "--ep", 3], "deals the experts into 8 sets, which 3 ranks"),
    ],
)
def test_what_cannot_keep_the_promise_is_refused(model, ranks, flags, message, tmp_path):
    flags = ["--deterministic", *flags]
    result = run(tmp_path, [{"prompt": "A"}], *flags, model=model, ranks=ranks, status=2)
    assert result.stderr.count(message) == 1
