import json

import pytest

from tests.launcher.batch.jobs import MODEL


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A config for dummy weights, so small that it hides nothing of what a job costs besides."""
    config = json.loads((MODEL / "config.json").read_text())
    config.update(num_hidden_layers=1, num_attention_heads=1, num_key_value_heads=1)
    config.update(hidden_size=32, intermediate_size=32, vocab_size=64, max_position_embeddings=8192)
    folder = tmp_path_factory.mktemp("tiny")
    (folder / "config.json").write_text(json.dumps(config))
    return folder
