"""Times the shapes of `lockstep bench kernels` in FlashInfer, cuDNN, cuBLASLt and torch.

    python -m tests.performance.ops_against_peers MODEL [FLAG OF BENCH...]

MODEL needs only its config.json. As lockstep does, a peer runs in a graph on a GPU, and changes its
weights or its cache from one pass to the next. Peers work in BF16 unless their name says FP8, and
a gated product includes its gate. One that cannot run is listed at the end, with the reason.
"""

import argparse
import importlib
import math
from functools import cache, partial

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import linear, rms_norm, scaled_dot_product_attention, silu

from tests.performance.experts_against_torch import draw, microseconds, run_lockstep

PAGE_TOKENS = 16
UNCACHED_BYTES = 512 << 20
FP8 = torch.float8_e4m3fn


@cache
def flashinfer():
    return importlib.import_module("flashinfer")


class Case:
    """A row of lockstep's table. Each peer is a method that makes one pass, and gives its bytes."""

    def __init__(self, row, figures, device):
        self.name, self.tokens, self.context = row["name"], row["tokens"], row["context"]
        self.inputs, self.outputs = row["inputs"], row["outputs"]
        self.heads = [figures[name] for name in ("heads", "kv_heads", "head_dim")]
        self.cache_dtype = FP8 if figures["cache_dtype"] == "FP8" else torch.bfloat16
        self.decodes = self.name == "decode_attention"
        self.sequences, self.queries = (self.tokens, 1) if self.decodes else (1, self.tokens)
        self.device = device

    def draw(self, *shape, variance=1):
        return draw(shape, variance, self.device)

    def gated(self, product):
        if self.name != "gate_up":
            return product
        gate, up = product.chunk(2, -1)
        return silu(gate) * up

    def product(self):
        rows = self.draw(self.tokens, self.inputs)
        weight = self.draw(self.outputs, self.inputs, variance=1 / self.inputs)
        return lambda: self.gated(linear(rows, weight)), weight.nbytes

    def fp8_product(self):
        rows = self.draw(self.tokens, self.inputs).to(FP8)
        weight = self.draw(self.outputs, self.inputs).to(FP8)
        scale = torch.ones((), device=self.device)
        multiply = partial(torch._scaled_mm, rows, weight.T, scale, scale, out_dtype=torch.bfloat16)
        return lambda: self.gated(multiply()), weight.nbytes

    def norm(self):
        rows, residual = (self.draw(self.tokens, self.inputs) for _ in range(2))
        weight = self.draw(self.inputs)
        return lambda: rms_norm(residual.add_(rows), [self.inputs], weight, 1e-6), 3 * rows.nbytes

    def flashinfer_norm(self):
        rows, residual = (self.draw(self.tokens, self.inputs) for _ in range(2))
        run = partial(flashinfer().fused_add_rmsnorm, rows, residual, self.draw(self.inputs))
        return run, 2 * rows.nbytes

    def unpaged_attention(self, backends):
        heads, kv_heads, head_dim = self.heads
        queries = self.draw(self.sequences, heads, self.queries, head_dim)
        cached = self.draw(2, self.sequences, kv_heads, self.context, head_dim)

        def run():
            with sdpa_kernel(backends):
                options = {"is_causal": not self.decodes, "enable_gqa": True}
                return scaled_dot_product_attention(queries, *cached, **options)

        return run, cached.nbytes

    def paged_attention(self):
        heads, kv_heads, head_dim = self.heads
        width = math.ceil(self.context / PAGE_TOKENS)
        count = partial(torch.arange, dtype=torch.int32, device=self.device)
        last = count(self.sequences).fill_((self.context - 1) % PAGE_TOKENS + 1)
        table = [width * count(self.sequences + 1), count(self.sequences * width), last]
        pages = self.draw(self.sequences * width, 2, kv_heads, PAGE_TOKENS, head_dim)
        pages = pages.to(self.cache_dtype)
        types = {"q_data_type": torch.bfloat16, "kv_data_type": self.cache_dtype}
        workspace = torch.zeros(128 << 20, dtype=torch.uint8, device=self.device)
        if self.decodes:
            wrapper = flashinfer().BatchDecodeWithPagedKVCacheWrapper(
                workspace, "HND", use_tensor_cores=True
            )
            wrapper.plan(*table, *self.heads, PAGE_TOKENS, **types)
        else:
            wrapper = flashinfer().BatchPrefillWithPagedKVCacheWrapper(workspace, "HND")
            rows = self.tokens * count(2)
            wrapper.plan(rows, *table, *self.heads, PAGE_TOKENS, causal=True, **types)
        return partial(wrapper.run, self.draw(self.tokens, heads, head_dim), pages), pages.nbytes

    def sample(self):
        logits = self.draw(self.tokens, self.inputs).float()
        noise = torch.empty_like(logits)
        return lambda: (logits.softmax(-1) / noise.exponential_()).argmax(-1), logits.nbytes

    def flashinfer_sample(self):
        logits = self.draw(self.tokens, self.inputs).float()
        return partial(flashinfer().sampling.sampling_from_logits, logits), logits.nbytes

    def peers(self):
        """By name. Only torch's own run on the CPU."""
        if self.name == "add_norm":
            return {"torch": self.norm, "FlashInfer": self.flashinfer_norm}
        if self.name == "sample":
            return {"torch": self.sample, "FlashInfer": self.flashinfer_sample}
        if self.name.endswith("attention"):
            return {
                "torch": partial(self.unpaged_attention, [SDPBackend.FLASH_ATTENTION]),
                "cuDNN": partial(self.unpaged_attention, [SDPBackend.CUDNN_ATTENTION]),
                "FlashInfer": self.paged_attention,
            }
        if self.name == "rotate":  # no peer has the norms, the rotation and the cache in one op
            return {}
        if self.device == "cpu":
            return {"torch": self.product}
        return {"cuBLASLt": self.product, "cuBLASLt FP8": self.fp8_product}

    def time(self, make_pass):
        first, size = make_pass()
        count = min(math.ceil(UNCACHED_BYTES / size), 2 if self.device == "cpu" else 32)
        return microseconds([first, *(make_pass()[0] for _ in range(count - 1))], self.device)


@torch.inference_mode()
def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("model")
    arguments, flags = parser.parse_known_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    figures = run_lockstep(arguments.model, "--device", device, *flags)
    if device == "cuda":
        torch.backends.cuda.preferred_blas_library("cublaslt")

    print(f"# microseconds, beside torch {torch.__version__}")
    print(f"{'op':18}{'tokens':>7}{'lockstep':>11}  {'peer':13}{'its time':>11}  peer / lockstep")
    reasons = {}
    for row in figures["ops"]:
        case = Case(row, figures, device)
        for peer, make_pass in case.peers().items():
            if device == "cpu" and peer != "torch":
                reasons[peer] = "it needs a GPU"
                continue
            try:
                theirs = case.time(make_pass)
            except Exception as error:  # a peer may fail in any way
                reasons[f"{peer} for {case.name}"] = str(error).partition("\n")[0]
                continue
            times = f"{row['us']:11.1f}  {peer:13}{theirs:11.1f}{theirs / row['us']:17.2f}"
            print(f"{case.name:18}{case.tokens:7}{times}", flush=True)
    for peer, reason in reasons.items():
        print(f"# {peer} did not run: {reason}")


if __name__ == "__main__":
    main()
