#!/usr/bin/env python3
"""Adds a source file to a trace set, as a solution for each definition that a pattern matches.

A .cu file is for the GPU, and any other is for the CPU. Either exports the function `run`.
"""

import argparse
import json
from pathlib import Path

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path, help="the trace set")
parser.add_argument("pattern", help="such as 'silu_and_mul_*'")
parser.add_argument("source", type=Path)
arguments = parser.parse_args()

source: Path = arguments.source
is_cuda = source.suffix == ".cu"
definitions = sorted(arguments.folder.glob(f"definitions/*/{arguments.pattern}.json"))
if not definitions:
    parser.error(f"no definition in {arguments.folder} matches {arguments.pattern}")
for definition in definitions:
    solution = {
        "name": f"{definition.stem}_example",
        "definition": definition.stem,
        "author": "example",
        "spec": {
            "language": "cuda" if is_cuda else "cpp",
            "target_hardware": ["cuda" if is_cuda else "cpu"],
            "entry_point": f"{source.name}::run",
        },
        "sources": [{"path": source.name, "content": source.read_text(encoding="utf-8")}],
    }
    path = arguments.folder / "solutions" / "example" / f"{solution['name']}.json"
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(solution, indent=2) + "\n")
    print(definition.stem)
