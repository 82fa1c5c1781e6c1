"""The projection must count the collectives that the real layout makes."""

import json
import sys

import pytest

from tests.harness import MINIATURES, ROOT, execute, run_batch


@pytest.mark.full
@pytest.mark.parametrize(("name", "layout"), [("qwen2", []), ("qwen3_moe", ["--ep", 2])])
def test_links_are_added_for_each_collective_of_a_step(tmp_path, name, layout):
    model, path = tmp_path / "model", tmp_path / "profile.json"
    model.mkdir()
    config = json.loads((MINIATURES / name / "config.json").read_text())
    config |= {"num_attention_heads": 4, "num_key_value_heads": 2}
    config |= {"mlp_only_layers": [], "decoder_sparse_step": 1}
    (model / "config.json").write_text(json.dumps(config))
    flags = ["--device", "cpu", "--load-format", "dummy", "--profile", path, *layout]
    run_batch(tmp_path, model, [{"prompt": [1], "max_tokens": 1}], *flags, ranks=2)
    totals = json.loads(path.read_text())["otherData"]["ranks"][0]["totals"]
    made = sum(total["calls"] for total in totals if total["kind"] == "collective")

    words = ["-m", "tests.performance.project_shard", model, "--ranks", 2, "--batch-sizes", 3]
    words += ["--device", "cpu", "--input-len", 4, "--output-len", 4, "--link-us", 1000]
    lines = execute(sys.executable, *words, env={"PYTHONPATH": str(ROOT)}).stdout.splitlines()
    assert "PROJECTION" in lines[0]
    _, alone, counted, links, projected = map(float, lines[3].split()[:5])
    assert counted == made
    assert (links, projected) == pytest.approx((made, alone + made), abs=0.01)
