"""The encoder example, on small random weights."""

import json
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

example = SimpleNamespace(
    **runpy.run_path(str(Path(__file__).parents[1] / "examples" / "sentence_encoder.py"))
)
SENTENCES = [[1, 2, 3], list(range(40)), [7]]


def test_padding_changes_no_sentences_vector():
    encoder = example.Encoder(*example.random_model(width=16))
    alone = [encoder.embed(*example.padded([sentence]))[0] for sentence in SENTENCES]
    np.testing.assert_allclose(encoder.embed(*example.padded(SENTENCES)), alone, atol=1e-5)


def test_a_model_loads_from_a_folder_which_must_be_whole(tmp_path):
    safetensors = pytest.importorskip("safetensors.numpy")
    config, weights = example.random_model(width=16)
    safetensors.save_file(weights, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(config | {"model_type": "bert", "hidden_act": "gelu"}))
    with pytest.raises(SystemExit, match=r"lacks tokenizer\.json"):
        example.load(tmp_path)

    (tmp_path / "tokenizer.json").touch()
    batch = example.padded(SENTENCES)
    loaded = example.Encoder(*example.load(tmp_path)[:2])
    np.testing.assert_allclose(loaded(*batch), example.NumpyEncoder(config, weights)(*batch), atol=1e-4)

    (tmp_path / "config.json").write_text(json.dumps(config | {"model_type": "mpnet"}))
    with pytest.raises(SystemExit, match="mpnet"):
        example.load(tmp_path)
