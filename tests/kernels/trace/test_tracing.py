"""--trace-dir."""

import json
import os
import sys

import numpy as np
import pytest
import safetensors.numpy

from tests.harness import LOCKSTEP, MINIATURES, ROOT, execute, lockstep, read_lines
from tests.kernels.trace.trace_sets import add_traces, answer_variously, definitions, workloads
from tests.rank.models.test_models import ask, check, miniature_cases

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
def test_two_ranks_trace_without_changing_the_answers(device, tmp_path):
    model, trace = MINIATURES / "qwen3_moe", tmp_path / "trace"
    flags = ["--device", device, "--ep", 2]
    plain = answer_variously(tmp_path, model, *flags, ranks=2)
    assert answer_variously(tmp_path, model, *flags, "--trace-dir", trace, ranks=2) == plain

    names = set(definitions(trace))
    assert names >= {
        "rmsnorm_h72",
        "fused_add_rmsnorm_h72",
        "gemm_n160_k72",
        "gemm_n288_k72_f32",
        "silu_and_mul_i128",  # each rank has its own width, and its own count of experts
        "silu_and_mul_i96",
        "moe_silu_topk3_e4_h72_i160",
        "moe_silu_topk3_e3_h72_i160",
        "gqa_paged_decode_h3_kv1_d32_ps16",
        "gqa_paged_prefill_causal_h3_kv1_d32_ps16",
        "top_k_top_p_sampling_from_probs_v519",
    }
    for name in names:
        shapes = [str(workload["axes"]) for workload in workloads(trace, name)]
        assert 0 < len(shapes) == len(set(shapes))

    def lengths(workload):
        lists = safetensors.numpy.load_file(trace / workload["inputs"]["kv_indptr"]["path"])
        return list(16 * (np.diff(lists["kv_indptr"]) - 1) + lists["kv_last_page_len"])

    prefills = workloads(trace, "gqa_paged_prefill_causal_h3_kv1_d32_ps16")
    assert {length for workload in prefills for length in lengths(workload)} <= {9, 16, 33, 70}

    ops = json.loads((trace / "summary.json").read_text())["ops"]
    shares = [op["share"] for op in ops]
    assert shares == sorted(shares, reverse=True) and 0 < sum(shares) <= 1.001
    assert {op["name"] for op in ops} > {"gemm_n160_k72", "rotate", "sample"}
    assert any(op["kind"] == "collective" for op in ops)


@pytest.mark.full
def test_a_trace_set_stays_bounded_and_keeps_its_definitions(tmp_path):
    trace = tmp_path / "trace"
    flags = ["bench", "throughput", "--model", MINIATURES / "qwen3", "--device", "cpu"]
    flags += ["--trace-dir", trace, "--input-len", 4, "--output-len", 2, "--num-prompts", 3]
    lockstep(*flags)
    first = workloads(trace, "rmsnorm_h88")
    other = trace / "definitions/rmsnorm/fused_add_rmsnorm_h88.json"
    other.write_text(other.read_text().replace("1e-06", "1e-05"))
    before = workloads(trace, other.stem)

    requests = [{"prompt": [1], "max_tokens": 50 + n, "ignore_eos": True} for n in range(50)]
    job = ["run", "--model", MINIATURES / "qwen3", "--device", "cpu", "-i", "-", "-o", "-"]
    log = lockstep(*job, "--trace-dir", trace, stdin="\n".join(map(json.dumps, requests))).stderr
    both = workloads(trace, "rmsnorm_h88")
    assert len(both) == 32 and both[: len(first)] == first
    assert f"{other} is not this job's definition" in log
    assert workloads(trace, other.stem) == before


def test_a_folder_that_cannot_be_made_is_refused(tmp_path):
    (tmp_path / "file").touch()
    job = ["run", "--model", MINIATURES / "qwen3", "--device", "cpu", "-i", "-", "-o", "-"]
    result = lockstep(
        *job, "--trace-dir", tmp_path / "file/trace", stdin='{"prompt": "a"}', status=2
    )
    assert "--trace-dir" in result.stderr


@pytest.fixture
def bench(tmp_path, monkeypatch):
    monkeypatch.setenv("FIB_CACHE_PATH", str(tmp_path / "cache"))
    monkeypatch.setenv("FLASHINFER_WORKSPACE_BASE", str(tmp_path))
    return pytest.importorskip("flashinfer_bench")


def check_example(definition, reference, example):
    """The reference, on the inputs of one of the job's calls, gives what our op gave."""
    inputs = [example[name] for name in definition.inputs]
    ours = example[next(iter(definition.outputs))]
    if definition.op_type == "sampling":
        module = {}
        exec(definition.reference, module)
        kept = module["survivors"](example["probs"], example.get("top_k"), example.get("top_p"))
        assert (kept.gather(1, ours[:, None]) > 0).all()
        assert (kept.gather(1, reference(*inputs)[:, None]) > 0).all()
        return
    theirs = reference(*[tensor if tensor.dim() else tensor.item() for tensor in inputs])
    theirs = (theirs[0] if isinstance(theirs, tuple) else theirs).float()
    assert ours.float().norm() > 0
    assert (ours.float() - theirs).norm() <= 2**-7 * theirs.norm(), definition.name


@pytest.mark.full
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("model", ["llama", "qwen3_moe", "gpt_oss", "gemma4_moe", "qwen3_next"])
def test_the_real_package_loads_it_and_its_references_agree(model, device, bench, tmp_path):
    from flashinfer_bench.bench.utils import gen_inputs, load_safetensors
    from flashinfer_bench.compile import BuilderRegistry
    from safetensors.torch import load_file

    trace = tmp_path / "trace"
    answer_variously(tmp_path, MINIATURES / model, "--device", device, "--trace-dir", trace)
    loaded, builders = bench.TraceSet.from_path(trace), BuilderRegistry.get_instance()
    op_types = {"rmsnorm", "gemm", "gqa_paged", "sampling"}
    op_types |= {"llama": {"activation"}, "gpt_oss": {"moe"}}.get(model, {"activation", "moe"})
    assert {definition.op_type for definition in loaded.definitions.values()} == op_types
    for name, definition in loaded.definitions.items():
        example = load_file(trace / "blob/examples" / f"{name}.safetensors")
        check_example(definition, builders.build_reference(definition), example)
        (baseline,) = loaded.solutions[name]
        for line in loaded.workloads[name]:
            tensors = load_safetensors(definition, line.workload, trace)
            inputs = gen_inputs(definition, line.workload, "cpu", tensors)
            assert definition.get_axes_values_from_inputs(inputs) == line.workload.axes
            outputs = builders.build(definition, baseline)(*inputs)
            outputs = outputs if isinstance(outputs, tuple) else [outputs]
            assert [list(t.shape) for t in outputs] == definition.get_output_shapes(
                line.workload.axes
            )
            assert [t.dtype for t in outputs] == definition.torch_output_dtypes
            assert all(t.isfinite().all() for t in outputs)


TYPED_SOLUTION = """
#include <cmath>
#include <cstring>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/function.h>

static float widen(uint32_t bits) { bits <<= 16; float x; memcpy(&x, &bits, 4); return x; }

static void run(tvm::ffi::TensorView input, tvm::ffi::TensorView output) {
    TVM_FFI_ICHECK(input.IsContiguous() && input.dtype().code == kDLBfloat);
    if (output.size(0) > 100) TVM_FFI_THROW(ValueError) << "too many rows";
    auto *x = static_cast<uint16_t *>(input.data_ptr());
    for (int64_t i = 0, width = output.size(1); i < output.numel(); i++) {
        float gate = widen(x[i + i / width * width]), up = widen(x[i + i / width * width + width]);
        float y = gate / (1 + std::exp(-gate)) * up;
        uint32_t bits;
        memcpy(&bits, &y, 4);
        static_cast<uint16_t *>(output.data_ptr())[i] = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    }
}

TVM_FFI_DLL_EXPORT_TYPED_FUNC(run, run);
"""


@pytest.mark.full
def test_a_solution_goes_through_the_real_tvm_ffi(bench, tmp_path):
    model, trace, source = MINIATURES / "qwen3", tmp_path / "trace", tmp_path / "silu.cc"
    cases, flags = miniature_cases("qwen3"), ["--device", "cpu"]
    check("traced", cases, ask(tmp_path, model, cases, *flags, "--trace-dir", trace))
    source.write_text(TYPED_SOLUTION)
    adder = ROOT / "examples/kernel/add_solution.py"
    definition = execute(sys.executable, adder, trace, "silu_and_mul_*", source).stdout.strip()
    add_traces(trace, definition, f"{definition}_example")
    assert bench.TraceSet.from_path(trace).traces[definition][0].is_successful()
    execute(sys.executable, ROOT / "tools/build-solutions", trace)

    check(
        "applied", cases, ask(tmp_path, model, cases, *flags, "--apply", trace, "--apply-if-slower")
    )
    solutions = json.loads((tmp_path / "results.jsonl.manifest.json").read_text())["solutions"]
    assert sum(entry["calls"] for entry in solutions["applied"]) > 0
    assert {entry["reason"] for entry in solutions["left_out"]} == {
        "it raised ValueError: too many rows"
    }


@pytest.mark.full
@pytest.mark.gpu(real=True)
def test_the_example_goes_round_the_whole_loop(bench, tmp_path):
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("flashinfer-bench run needs a GPU that torch can use")
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    env = {"LOCKSTEP": str(LOCKSTEP), "PATH": path}
    execute(ROOT / "examples/kernel/loop", MINIATURES / "qwen3", tmp_path, env=env, timeout=1200)
    solutions = json.loads((tmp_path / "applied.jsonl.manifest.json").read_text())["solutions"]
    assert sum(entry["calls"] for entry in solutions["applied"]) > 0 and not solutions["left_out"]
    traced, applied = (
        [line["response"]["body"]["choices"] for line in read_lines(tmp_path / name)]
        for name in ("traced.jsonl", "applied.jsonl")
    )
    assert applied == traced
