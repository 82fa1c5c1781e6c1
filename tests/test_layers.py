"""The tree keeps its shape: a folder includes only folders above it."""

import re

from tests.harness import ROOT

FOLDERS = ["base", "kernels", "weights", "collectives", "moe_ep", "rank", "launcher"]


def sources(folder):
    return [
        path for path in (ROOT / folder).rglob("*") if path.suffix in (".c", ".h", ".cu", ".cuh")
    ]


def test_folders_include_only_those_above():
    for depth, folder in enumerate(FOLDERS):
        for path in sources(folder):
            for included in re.findall(r'#include "([^"]+)"', path.read_text()):
                assert included.split("/")[0] in FOLDERS[: depth + 1], f"{path}: {included}"


def test_kernels_know_no_mpi():
    for path in sources("base") + sources("kernels") + sources("weights"):
        assert "<mpi.h>" not in path.read_text(), path


def test_cuda_sources_stay_in_cuda_folders():
    for folder in FOLDERS:
        for path in sources(folder):
            assert path.suffix not in (".cu", ".cuh") or "cuda" in path.parent.parts, path
