"""Cuts a few real layers out of the demo model, small enough to carry to a machine with a GPU:

python -m tests.miniatures.cut_real_layers FOLDER    # then set LOCKSTEP_REAL_LAYERS=FOLDER
"""

import json
import shutil
import sys
from pathlib import Path

from tests.checkpoints import edit_config, read_tensors, write_tensors
from tests.published import demo_folder

LAYERS = 3
VOCABULARY = 2048


def is_kept(name):
    return not name.startswith("model.layers.") or int(name.split(".")[2]) < LAYERS


def cut_tokenizer(source):
    """Keeps the first tokens and the merges that make them, which is how BPE would have stopped."""
    tokenizer = json.loads(source.read_text(encoding="utf-8"))
    model = tokenizer["model"]
    kept = {token: number for token, number in model["vocab"].items() if number < VOCABULARY}
    pairs = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    model["vocab"] = kept
    model["merges"] = [pair for pair in pairs if {*pair, "".join(pair)} <= kept.keys()]
    return tokenizer


def cut(source, target):
    target.mkdir(parents=True, exist_ok=True)
    for name in ("config.json", "generation_config.json", "tokenizer_config.json"):
        shutil.copyfile(source / name, target / name)
    edit_config(target, num_hidden_layers=LAYERS, vocab_size=VOCABULARY)
    (target / "tokenizer.json").write_text(json.dumps(cut_tokenizer(source / "tokenizer.json")))
    tensors = {name: value for name, value in read_tensors(source).items() if is_kept(name)}
    tensors["model.embed_tokens.weight"] = tensors["model.embed_tokens.weight"][:VOCABULARY]
    write_tensors(target, tensors)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    cut(demo_folder(), Path(sys.argv[1]))
