"""Times one expert layer through lockstep and through torch's grouped GEMM, on the same device.

    python -m tests.performance.experts_against_torch MODEL

MODEL needs only its config.json. Both sides run the router, the routing and the experts, in a graph
on a GPU, and change their tokens and their copy of the weights from one pass to the next. torch's
two grouped GEMMs are also timed alone. The exit status is 1 if lockstep is slower than torch's
layer at any size.
"""

import argparse
import json
import math
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from torch.nn.functional import silu

from tests.harness import lockstep

REPEATS = 5


class Layer:
    def __init__(self, shape, device):
        experts, hidden, width = shape["experts"], shape["hidden"], shape["width"]
        self.top_k = shape["top_k"]
        self.ids = torch.arange(experts, device=device)
        self.router = draw((experts, hidden), 1 / hidden, device)
        self.gate_up = draw((experts, 2 * width, hidden), 1 / hidden, device)
        self.down = draw((experts, hidden, width), 1 / width, device)

    def route(self, inputs, dealt):
        """The routes' experts and weights. Experts that were dealt replace the router's."""
        weights, experts = (inputs @ self.router.T).float().softmax(-1).topk(self.top_k)
        weights = weights / weights.sum(-1, keepdim=True)
        return experts if dealt is None else dealt, weights.bfloat16()

    def sort(self, inputs, experts):
        """A row of input for each route, by expert; where each expert's rows end; their routes."""
        ascending, order = experts.flatten().sort()
        ends = torch.searchsorted(ascending, self.ids, right=True, out_int32=True)
        return inputs[order // self.top_k], ends, order

    def multiply(self, rows, ends, activate):
        gate_up = torch._grouped_mm(rows, self.gate_up.mT, offs=ends)
        return torch._grouped_mm(activate(*gate_up.chunk(2, -1)), self.down.mT, offs=ends)

    def __call__(self, inputs, dealt):
        experts, weights = self.route(inputs, dealt)
        rows, ends, order = self.sort(inputs, experts)
        results = self.multiply(rows, ends, lambda gate, up: silu(gate) * up)
        results = torch.empty_like(results).index_copy_(0, order, results)
        return (weights[:, None] @ results.view(len(inputs), self.top_k, -1))[:, 0]

    def check(self, inputs, dealt):
        """Compares the last token with the plain formula."""
        experts, weights = (routes[-1] for routes in self.route(inputs, dealt))
        gate, up = (self.gate_up[experts].float() @ inputs[-1].float()).chunk(2, -1)
        results = (self.down[experts].float() @ (silu(gate) * up)[..., None])[..., 0]
        expected = weights.float() @ results
        assert (self(inputs, dealt)[-1] - expected).norm() < expected.norm() / 50


def draw(shape, variance, device):
    spread = math.sqrt(3 * variance)
    return torch.empty(shape, dtype=torch.bfloat16, device=device).uniform_(-spread, spread)


def time_on_cpu(run):
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def time_on_gpu(run):
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    run()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3


def microseconds(passes, device):
    def run():
        for one in passes:
            one()

    run()
    if device == "cpu":
        measure = partial(time_on_cpu, run)
    else:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            run()
        measure = partial(time_on_gpu, graph.replay)
    return 1e6 * statistics.median(measure() for _ in range(REPEATS)) / len(passes)


def time_torch(layers, tokens, balanced, device):
    """The whole layer, and its two grouped GEMMs alone."""
    count = 2 if device == "cpu" else 32 if tokens == 1 else 4
    (experts, hidden), top_k = layers[0].router.shape, layers[0].top_k
    inputs = draw((count, tokens, hidden), 1, device)
    dealt = torch.arange(count * tokens * top_k, device=device).view(count, tokens, top_k) % experts
    whole, products = [], []
    for index in range(count):
        layer, routes = layers[index % len(layers)], dealt[index] if balanced else None
        whole.append(partial(layer, inputs[index], routes))
        rows, ends, _ = layer.sort(inputs[index], layer.route(inputs[index], routes)[0])
        products.append(partial(layer.multiply, rows, ends, lambda gate, _: gate))
    layers[0].check(inputs[0], dealt[0] if balanced else None)
    return microseconds(whole, device), microseconds(products, device)


def run_lockstep(model, *flags):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "kernels.json"
        print(lockstep("bench", "kernels", "--model", model, "--json", path, *flags).stdout)
        return json.loads(path.read_text())


@torch.inference_mode()
def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--max-tokens", type=int, default=8192)
    arguments = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    flags = ["--device", device, "--max-num-batched-tokens", arguments.max_tokens]
    ours = run_lockstep(arguments.model, *flags)

    torch.manual_seed(0)
    layers = [Layer(ours, device) for _ in range(1 if device == "cpu" else 4)]
    print(f"# microseconds, beside torch {torch.__version__}")
    print("  tokens   routing    lockstep  torch layer  its GEMMs  layer / lockstep")
    slower = False
    for row in ours["rows"]:
        for routing in ("balanced", "routed"):
            whole, products = time_torch(layers, row["tokens"], routing == "balanced", device)
            own = row[f"{routing}_us"]
            print(
                f"{row['tokens']:8} {routing:>9} {own:11.1f} {whole:12.1f} {products:10.1f}"
                f" {whole / own:17.2f}",
                flush=True,
            )
            slower |= own > whole
    return int(slower)


if __name__ == "__main__":
    sys.exit(main())
