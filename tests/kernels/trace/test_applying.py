"""--apply, with the solutions of solutions.cc."""

import fnmatch
import json
import shutil
from pathlib import Path

import pytest

from tests.checkpoints import copy_miniature, edit_config
from tests.harness import MINIATURES, execute, lockstep
from tests.kernels.trace.trace_sets import add_traces, answer_variously, definitions
from tests.rank.models.test_models import ask, check, miniature_cases

CPU = ["--device", "cpu"]


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    if not shutil.which("c++"):
        pytest.skip("there is no C++ compiler")
    path = tmp_path_factory.mktemp("library") / "solution.so"
    execute("c++", "-O3", "-shared", "-fPIC", Path(__file__).with_name("solutions.cc"), "-o", path)
    return path


def add(trace, library, pattern, symbol, name=None, spec=None, **traced):
    """Adds a solution for each matching definition, as if it had been benchmarked and built."""
    matching = fnmatch.filter(definitions(trace), pattern)
    assert matching
    for definition in matching:
        solution = {"name": f"{definition}.{name or symbol}", "definition": definition}
        solution["spec"] = {"language": "cpp", "target_hardware": ["CPU"]}
        solution["spec"] |= {"entry_point": f"solutions.cc::{symbol}"} | (spec or {})
        build = trace / "libraries" / solution["name"]
        build.mkdir(parents=True)
        shutil.copy(library, build)
        for path in build / "solution.json", trace / "solutions" / f"{solution['name']}.json":
            path.write_text(json.dumps(solution))
        add_traces(trace, definition, solution["name"], **traced)


def verdicts(folder):
    return json.loads((folder / "results.jsonl.manifest.json").read_text())["solutions"]


@pytest.mark.parametrize(("ranks", "flags"), [(None, []), (2, ["--ep", 2, "--no-fuse-allreduce"])])
def test_every_kind_of_solution_gives_the_models_answers(ranks, flags, library, tmp_path):
    model, cases, trace = MINIATURES / "qwen3_moe", miniature_cases("qwen3_moe")[:3], tmp_path / "t"
    built_in = ask(tmp_path, model, cases, *CPU, *flags, "--trace-dir", trace, ranks=ranks)
    for pattern, symbol in {
        "*norm*": "norm",
        "gemm*": "gemm",
        "silu*": "silu",
        "moe*": "moe",
    }.items():
        add(trace, library, pattern, symbol)
    answers = ask(
        tmp_path, model, cases, *CPU, *flags, "--apply", trace, "--apply-if-slower", ranks=ranks
    )
    check("applied", cases, answers)
    assert answers != built_in, "the solutions round otherwise, so this shows that they ran"
    called = {e["solution"].split(".")[1] for e in verdicts(tmp_path)["applied"] if e["calls"]}
    assert called == {"norm", "gemm", "silu", "moe"}
    assert verdicts(tmp_path)["left_out"] == []


@pytest.mark.alone
def test_a_faster_solution_is_applied_and_changes_nothing(library, tmp_path):
    model, trace = copy_miniature("qwen3", tmp_path), tmp_path / "trace"
    edit_config(model, hidden_act="gelu", hidden_size=8, intermediate_size=2048)
    flags = [*CPU, "--load-format", "dummy"]
    built_in = answer_variously(tmp_path, model, *flags, "--trace-dir", trace)
    add(trace, library, "gelu_and_mul_*", "gelu")
    assert answer_variously(tmp_path, model, *flags, "--apply", trace) == built_in
    applied = verdicts(tmp_path)["applied"]
    assert sum(entry["calls"] for entry in applied) > 0
    assert all(entry["microseconds"] < entry["built_in_microseconds"] for entry in applied)


def test_what_is_left_out_has_its_reason(library, tmp_path):
    model, trace, norm = MINIATURES / "qwen3", tmp_path / "trace", "fused_add_rmsnorm_h88"
    built_in = answer_variously(tmp_path, model, *CPU, "--trace-dir", trace)
    reasons = {
        "norm_with_another_epsilon": "it is wrong: output[",
        "norm_a_little_high": "% from the built-in op's",
        "nothing": "is nan",
        "failure": "failed with status -1",
        "norm_slowly": "it is slower",
        "absent": "does not export __tvm_ffi_absent",
    }
    for symbol in reasons:
        add(trace, library, norm, symbol)
    specs = {
        "it needs Python": {"language": "triton"},
        "not for the CPU": {"language": "cuda"},
        "allocates its outputs": {"destination_passing_style": False},
    }
    for index, (reason, spec) in enumerate(specs.items()):
        add(trace, library, norm, "norm", f"spec{index}", spec)
        reasons[f"spec{index}"] = reason
    for name, pattern, reason in [
        ("failed", norm, "did not pass: INCORRECT_NUMERICAL"),
        ("edited", norm, "has changed since it was built"),
        ("unbuilt", norm, "has not been built"),
        ("damaged", norm, "does not load"),
        ("half", "rmsnorm_h88", "other operands or dtypes"),
        ("sampler", "top_k_top_p*", "seeds"),
        ("attention", "gqa_paged_decode*", "attention is not applied"),
    ]:
        add(trace, library, pattern, "norm", name)
        reasons[name] = reason
    add_traces(trace, norm, f"{norm}.failed", status="INCORRECT_NUMERICAL")
    (trace / f"libraries/{norm}.edited/solution.json").write_text("{}")
    shutil.rmtree(trace / f"libraries/{norm}.unbuilt")
    (trace / f"libraries/{norm}.damaged/solution.so").write_text("no library")
    half = trace / "definitions/rmsnorm/rmsnorm_h88.json"
    half.write_text(half.read_text().replace('"bfloat16"', '"float16"'))

    assert answer_variously(tmp_path, model, *CPU, "--apply", trace) == built_in
    result = verdicts(tmp_path)
    assert result["applied"] == []
    assert {entry["solution"].split(".")[1] for entry in result["left_out"]} == set(reasons)
    for entry in result["left_out"]:
        assert reasons[entry["solution"].split(".")[1]] in entry["reason"]


def test_the_next_fastest_steps_in_and_so_does_the_built_in_op(library, tmp_path):
    model, cases, trace = MINIATURES / "qwen3", miniature_cases("qwen3")[:1], tmp_path / "trace"
    ask(tmp_path, model, cases, *CPU, "--trace-dir", trace)
    for latency, symbol in enumerate(["nothing", "norm_that_gives_up", "norm"]):
        add(trace, library, "fused_add_rmsnorm_h88", symbol, latency=latency)
    for path in trace.glob("traces/*"):  # so the prompt's shape has no solution
        lines = path.read_text().splitlines(keepends=True)
        path.write_text("".join(line for line in lines if '"batch_size": 1}' in line))
    check(
        "applied", cases, ask(tmp_path, model, cases, *CPU, "--apply", trace, "--apply-if-slower")
    )
    wrong, failed, spare = (entry["reason"] for entry in verdicts(tmp_path)["left_out"])
    assert "wrong" in wrong and "failed" in failed and "gives_up is faster" in spare


@pytest.mark.parametrize(
    ("file", "flags", "words"),
    [
        ("other", [], "is not a trace set"),
        ("definitions/a.json", [], "a.json:1:"),
        ("traces/a.jsonl", [], "a.jsonl:1:"),
        ("other", ["--deterministic"], "--deterministic rules out"),
    ],
)
def test_what_cannot_be_applied_at_all_is_refused(file, flags, words, tmp_path):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_text("{oops")
    job = ["run", "--model", MINIATURES / "qwen3", *CPU, "-i", "-", "-o", "-", "--apply", tmp_path]
    assert words in lockstep(*job, *flags, stdin='{"prompt": "a"}', status=2).stderr


@pytest.mark.gpu
def test_a_wrong_solution_is_rejected_on_cuda(library, tmp_path):
    model, trace, flags = MINIATURES / "qwen3", tmp_path / "trace", ["--device", "cuda"]
    cases = miniature_cases("qwen3")[:1]
    built_in = ask(tmp_path, model, cases, *flags, "--trace-dir", trace)
    for pattern in "fused_add_rmsnorm_*", "gemm_*_f32", "silu*":
        add(trace, library, pattern, "nothing", spec={"language": "cuda"})
    add(trace, library, "rmsnorm_*", "norm")
    assert ask(tmp_path, model, cases, *flags, "--apply", trace) == built_in
    assert verdicts(tmp_path)["applied"] == []
    for entry in verdicts(tmp_path)["left_out"]:
        words = "it is wrong" if entry["solution"].endswith("nothing") else "is for the CPU"
        assert words in entry["reason"]


@pytest.mark.full
@pytest.mark.gpu(real=True)
@pytest.mark.parametrize("graphs", ["--no-enforce-eager", "--enforce-eager"])
def test_the_dispatch_adds_under_one_percent_to_a_decode_step(
    graphs, library, shared_data, tmp_path
):
    """The solutions are all left out, so that both runs have the same kernels."""
    trace, path = tmp_path / "trace", tmp_path / "figures.json"

    def token_ms(*flags):
        model = ["--model", shared_data / "configs/Meta-Llama-3.1-8B", "--load-format", "dummy"]
        sizes = ["--output-len", 32, "--max-num-seqs", 8, "--max-model-len", 256]
        lockstep("bench", "latency", *model, *sizes, "--no-floors", "--json", path, *flags)
        return json.loads(path.read_text())["output_token_ms"]

    token_ms("--trace-dir", trace, "--output-len", 2)
    add(trace, library, "silu*", "nothing", spec={"language": "cuda"})
    plain, dispatched = token_ms(graphs), token_ms(graphs, "--apply", trace)
    print(f"\n{graphs}: {plain:.3f} ms a token, and {dispatched:.3f} with the dispatch")
    assert dispatched < 1.01 * plain
