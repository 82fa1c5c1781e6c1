"""Altered copies of checkpoints, made without torch."""

import json
import shutil

import ml_dtypes
import numpy as np
import safetensors
import safetensors.numpy

from tests.harness import MINIATURES, driver, execute

FAMILIES = ["llama", "qwen2", "qwen3", "qwen3_moe"]
ABSENT = object()
DTYPES = {"BF16": ml_dtypes.bfloat16, "F16": np.float16, "F32": np.float32, "U8": np.uint8}


def copy_miniature(family, folder):
    return shutil.copytree(MINIATURES / family, folder / family)


def edit_config(folder, **settings):
    """Changes settings in config.json; ABSENT removes one."""
    config = json.loads((folder / "config.json").read_text()) | settings
    kept = {key: value for key, value in config.items() if value is not ABSENT}
    (folder / "config.json").write_text(json.dumps(kept))


def read_tensors(folder):
    return {
        name: np.frombuffer(tensor["data"], DTYPES[tensor["dtype"]]).reshape(tensor["shape"])
        for path in sorted(folder.glob("*.safetensors"))
        for name, tensor in safetensors.deserialize(path.read_bytes())
    }


def write_tensors(folder, tensors):
    """Replaces the folder's weights with one file."""
    for path in folder.glob("*.safetensors*"):
        path.unlink()
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def describe(model, *words, **options):
    """What the program makes of `model`; tests/launcher/driver_model.c lists the words."""
    return json.loads(execute(driver("model"), model, *words, **options).stdout)


def refusal(model, *words, **options):
    """Why the program does not open `model`."""
    return execute(driver("model"), model, *words, status=2, **options).stderr
