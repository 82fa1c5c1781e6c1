import pytest

from tests.harness import MINIATURES
from tests.launcher.http.servers import serving


@pytest.fixture(scope="package")
def server():
    with serving(MINIATURES / "qwen3", "--served-model-name", "mini", "--device", "cpu") as running:
        yield running
