"""slurm/sweep, without Slurm."""

import json
import os
from xml.etree import ElementTree

import pytest

from tests.harness import LOCKSTEP, MINIATURES, ROOT, execute


def sweep(folder, model, *flags, status=0):
    # Run from inside a real job, it must not start steps there.
    outer = [f"--unset={name}" for name in os.environ if name.startswith("SLURM")]
    words = [ROOT / "slurm" / "sweep", "--model", model, "-o", folder, "--device", "cpu", *flags]
    return execute("env", *outer, *words, env={"LOCKSTEP": str(LOCKSTEP)}, status=status)


@pytest.mark.full
def test_every_layout_is_measured_and_the_best_is_named(tmp_path):
    flags = ["--ranks", 2, "--num-prompts", 8, "--input-len", 8, "--output-len", 4]
    result = sweep(tmp_path, MINIATURES / "qwen3_moe", *flags)
    record = json.loads((tmp_path / "sweep.json").read_text())
    layouts = {each["layout"]: each for each in record["layouts"]}
    assert list(layouts) == ["tp1-dp1", "tp2-dp1", "tp1-dp2", "tp2-dp1-ep2", "tp1-dp2-ep2"]
    alone = layouts["tp1-dp1"]["tokens_per_second"]
    for name, each in layouts.items():
        figures = json.loads((tmp_path / f"{name}.throughput.json").read_text())
        rate = figures["output_tokens_per_second"]
        assert (each["ranks"], each["tokens_per_second"]) == (figures["ranks"], rate)
        assert each["efficiency_percent"] == pytest.approx(100 * rate / each["ranks"] / alone)
        assert (0 < each["collectives_percent"] < 100) == (name not in ("tp1-dp1", "tp1-dp2"))
    best = max(layouts, key=lambda name: layouts[name]["tokens_per_second"])
    assert record["best"]["throughput"] == best
    assert result.stdout == (tmp_path / "sweep.txt").read_text()
    assert f"best for throughput: {best}\n" in result.stdout
    texts = [element.text for element in ElementTree.parse(tmp_path / "sweep.svg").iter()]
    assert set(layouts) < set(texts)
    assert all("on CPU ranks" in text for text in (result.stdout, "".join(filter(None, texts))))


def test_a_sweep_in_which_nothing_runs_says_why(tmp_path):
    result = sweep(tmp_path, MINIATURES / "llama", "--ranks", 1, "--input-length", 8, status=2)
    assert "did you mean --input-len" in result.stderr
