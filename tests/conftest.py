import fcntl
import os
from pathlib import Path

import pytest

from tests.harness import EMULATED, HAS_GPU, SHARED
from tests.published import DEMO_MODEL, demo_folder


def runs_alone(item):
    """Miniatures can share a GPU. A test that needs a real one measures it, or fills it."""
    gpu = item.get_closest_marker("gpu")
    return item.get_closest_marker("alone") or (HAS_GPU and gpu and gpu.kwargs.get("real"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """A test that runs alone has the machine to itself. The gate keeps it from starving."""
    if not hasattr(item.config, "workerinput"):
        return (yield)
    folder = Path(item.config.option.basetemp).parent
    with open(folder / "gate", "w") as gate, open(folder / "machine", "w") as machine:
        fcntl.flock(gate, fcntl.LOCK_EX)
        fcntl.flock(machine, fcntl.LOCK_EX if runs_alone(item) else fcntl.LOCK_SH)
        fcntl.flock(gate, fcntl.LOCK_UN)
        return (yield)


def pytest_collection_modifyitems(items):
    # Those that run alone go first, so that they wait for no long test.
    items.sort(key=lambda item: not item.get_closest_marker("alone"))
    for item in items:
        mark = item.get_closest_marker("gpu")
        if mark and not HAS_GPU and (not EMULATED or mark.kwargs.get("real")):
            item.add_marker(pytest.mark.skip(reason="no GPU"))


@pytest.fixture(scope="session", autouse=True)
def private_model_cache(tmp_path_factory):
    os.environ["LOCKSTEP_CACHE"] = str(tmp_path_factory.mktemp("converted"))


@pytest.fixture(scope="session")
def shared_data():
    if not (SHARED / "data").is_dir():
        pytest.skip("the public test data is not beside the checkout")
    return SHARED / "data"


@pytest.fixture(scope="session")
def demo_model():
    """The folder of the published demo model, downloaded if need be."""
    pytest.importorskip("huggingface_hub")
    try:
        return str(demo_folder())
    except OSError as error:
        pytest.skip(f"{DEMO_MODEL} cannot be had: {error}")
