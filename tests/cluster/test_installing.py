"""A clone builds, and what it installs or packages runs a batch with the clone gone."""

import os
import shutil

import pytest

from tests.harness import MINIATURES, ROOT, execute, read_lines, write_lines
from tests.launcher.batch.jobs import Job, answers, numbered

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def products(tmp_path_factory):
    """A folder with `prefix`, from `cmake --install`, and the package if one can be made here."""
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    folder = tmp_path_factory.mktemp("products")
    clone = folder / "a clone"
    build = clone / "build"
    execute("git", "clone", "--quiet", "--depth=1", ROOT.as_uri(), clone)
    execute("cmake", "-S", clone, "-B", build, "-DLOCKSTEP_CUDA=OFF", "-DLOCKSTEP_TESTS=OFF")
    execute("cmake", "--build", build, "--parallel", len(os.sched_getaffinity(0)), timeout=1800)
    execute("cmake", "--install", build, "--prefix", folder / "prefix")
    if shutil.which("dpkg-shlibdeps"):
        execute("cpack", "--config", build / "CPackConfig.cmake", "-B", folder)
    shutil.rmtree(clone)
    return folder


def check_installation(prefix, folder):
    requests = numbered(4)
    expected = Job(folder, requests, name="expected.jsonl")
    expected.run("--device", "cpu", ranks=2)
    shutil.copytree(MINIATURES / "llama", folder / "model")
    write_lines(folder / "batch.jsonl", requests)
    words = ["run", "--model", "model", "-i", "batch.jsonl", "-o", "results.jsonl"]
    execute("env", "-C", folder, prefix / "bin/lockstep", *words, ranks=2)
    assert answers(read_lines(folder / "results.jsonl")) == answers(expected.results())
    assert "usage: array" in execute(prefix / "share/lockstep/slurm/array", "--help").stdout
    assert (prefix / "share/doc/lockstep/batch.md").exists()


def test_cmake_install(products, tmp_path):
    check_installation(products / "prefix", tmp_path)


@pytest.mark.skipif(not shutil.which("dpkg-shlibdeps"), reason="this is not a Debian system")
def test_the_debian_package(products, tmp_path):
    [package] = products.glob("lockstep_*.deb")
    needs = execute("dpkg-deb", "--field", package, "Depends").stdout
    assert all(name in needs for name in ("openmpi-bin", "libopenmpi", "libhdf5"))
    execute("dpkg-deb", "--extract", package, tmp_path / "root")
    check_installation(tmp_path / "root/usr", tmp_path)
