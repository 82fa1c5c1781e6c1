"""The image encoder's attention is right whatever cuDNN does, and says when it is not cuDNN's."""

import pytest

from tests.harness import BUILD, execute

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(
        not (BUILD / "tests" / "emulator" / "libcudnn.so").exists(),
        reason="the build has no stand-in for cuDNN",
    ),
]


@pytest.mark.parametrize(
    ("behaviour", "cause"), [("", None), ("planless", "planning gave"), ("wrong", "in a trial")]
)
def test_falling_back(behaviour, cause):
    environment = {"LOCKSTEP_EMULATED_CUDNN": behaviour}
    result = execute(BUILD / "tests" / "gpu_ops", "--small", "image_attention", env=environment)
    warnings = [line for line in result.stderr.splitlines() if "in place of cuDNN" in line]
    assert [cause in line for line in warnings] == ([True] if cause else [])
