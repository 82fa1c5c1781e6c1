"""Times a model's image encoder through lockstep and through transformers, on the same device.

    python -m tests.performance.images_against_transformers MODEL [--captions N]

MODEL needs only its config.json. Both sides have random BF16 weights and the same images.
transformers starts from patches that are on the device, and lockstep from pixels on the host.
--captions also runs a batch of N different 1-megapixel JPEGs, and says how long the device waited
for the host. The exit status is 1 if lockstep's encoder is not 1.5 times as fast.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from transformers import AutoConfig, AutoModel

from tests.harness import lockstep, run_batch
from tests.miniatures import vision

REPEATS = 5
GOAL = 1.5


def time_transformers(model, grids, device):
    config = AutoConfig.from_pretrained(model).vision_config
    with torch.device(device):
        tower = AutoModel.from_config(config, dtype=torch.bfloat16).eval()
        sizes = torch.tensor([[1, *grid] for grid in grids])
        width = 3 * config.temporal_patch_size * config.patch_size**2
        patches = torch.randn(int(sizes.prod(1).sum()), width, dtype=torch.bfloat16)
    times = []
    for _ in range(1 + REPEATS):
        start = time.perf_counter()
        tower(patches, grid_thw=sizes).pooler_output[-1, -1].item()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times[1:]), config._attn_implementation


def write_model(folder, model):
    """MODEL's config, with the miniatures' tokenizer and the published limits on images."""
    vision.write_settings(folder, "qwen3_vl")
    (folder / "preprocessor_config.json").unlink()
    config = json.loads((Path(model) / "config.json").read_text())
    vision.write_json(folder / "config.json", config | {"image_token_id": vision.FIRST_MARK + 2})


def caption(folder, model, count, flags):
    write_model(folder, model)
    requests = []
    for index in range(count):
        coarse = np.random.RandomState(index).randint(0, 256, (216, 288, 3), np.uint8)
        path = folder / f"{index}.jpg"
        Image.fromarray(coarse).resize((1160, 870)).save(path, quality=90)
        chat = [vision.turn(vision.image_part(path.as_uri()), "Describe this.")]
        requests.append({"messages": chat, "max_tokens": 32, "ignore_eos": True})
    flags = [*flags, "--load-format", "dummy", "--allowed-local-media-path", folder]
    _, manifest = run_batch(folder, folder, requests, *flags, timeout=3600)
    busy, idle = (manifest["timings"][f"device_{key}_seconds"] for key in ("busy", "idle"))
    print(f"captions: {count / (busy + idle):.2f} a second")
    print(f"the device waited for the host {100 * idle / (busy + idle):.1f}% of the time")


@torch.inference_mode()
def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--images", type=int, default=32)
    parser.add_argument("--captions", type=int, default=0)
    arguments = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    with tempfile.TemporaryDirectory() as name:
        path = Path(name) / "encoder.json"
        flags = ["--device", device, "--batch-size", arguments.images, "--json", path]
        print(lockstep("bench", "encoder", "--model", arguments.model, *flags, timeout=3600).stdout)
        ours = json.loads(path.read_text())
        if arguments.captions:
            caption(Path(name), arguments.model, arguments.captions, ["--device", device])
    sizes = [(int(row["rows"]), int(row["columns"])) for row in ours["rows"]]
    grids = [sizes[index % len(sizes)] for index in range(arguments.images)]
    theirs, attention = time_transformers(arguments.model, grids, device)
    ratio = theirs / ours["encoder_ms"]
    print(f"transformers with {attention}: {theirs:.2f} ms, {ratio:.2f} times lockstep's")
    return int(ratio < GOAL)


if __name__ == "__main__":
    sys.exit(main())
