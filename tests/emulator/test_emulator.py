"""The emulator's own checks can fail."""

import math

import pytest

from tests.harness import BUILD, EMULATED, execute

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not EMULATED, reason="only for the emulator")]
MISTAKES = BUILD / "tests" / "emulator" / "mistakes"


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("bounds", "are in no allocation"),
        ("alignment", "not a multiple of 16"),
        ("overlap", "reads what an earlier one may still be writing"),
        ("deadlock", "every warp waits for another"),
    ],
)
def test_a_fault_names_its_cause_and_kernel(name, cause):
    assert execute(MISTAKES, name, "right").stdout == "64\n"
    message = execute(MISTAKES, name, "wrong", status=1).stderr
    assert cause in message
    assert f"{name}(float const*, float*, bool)" in message


@pytest.mark.parametrize("name", ["barrier", "copy"])
def test_reading_shared_memory_too_early_gives_nan(name):
    assert execute(MISTAKES, name, "right").stdout == "64\n"
    assert math.isnan(float(execute(MISTAKES, name, "wrong").stdout))
