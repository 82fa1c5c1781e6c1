"""The ops' cases on the emulator, a suite at a time. On a GPU, CTest runs gpu_ops whole."""

import re

import pytest

from tests.harness import BUILD, EMULATED, ROOT, execute

SUITES = re.findall(r'\{"(\w+)", \w+_cases', (ROOT / "tests/kernels/ops/harness.c").read_text())


@pytest.mark.gpu
@pytest.mark.skipif(not EMULATED, reason="only for the emulator")
@pytest.mark.parametrize("suite", SUITES)
def test_kernels_match_their_formulas(suite):
    result = execute(BUILD / "tests" / "gpu_ops", "--small", suite, timeout=1200)
    assert result.stdout.endswith("\n0 cases failed\n")
