"""A real sentence encoder through dselect, beside ONNX Runtime and NumPy: tokens in, hidden states out.

pip install huggingface_hub onnxruntime safetensors scipy
python benchmarks/encoder.py [--shapes 16x128 1x32] [--padded] [--profile]
"""

from __future__ import annotations

import argparse
import statistics
import sys
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
from harness import Figure, describe_machine, interleaved, print_figures, print_table
from huggingface_hub import hf_hub_download

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "examples"))
from sentence_encoder import Encoder, NumpyEncoder, load

MODEL, ONNX_MODEL = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
TARGETS = {("16x128", "ONNX Runtime"): 1.0, ("1x32", "NumPy"): 1.1}
TOLERANCE = 1e-4  # Hidden states reach about 6.


def batch_of(shape: str, vocabulary: int, padded: bool) -> tuple[np.ndarray, np.ndarray]:
    sentences, length = map(int, shape.split("x"))
    random = np.random.default_rng(0)
    lengths = (
        random.integers(length // 2, length, (sentences, 1)) if padded else np.full((sentences, 1), length)
    )
    is_word = np.arange(length) < lengths
    return random.integers(1, vocabulary, (sentences, length)) * is_word, is_word


def run_onnx(session: onnxruntime.InferenceSession, tokens: np.ndarray, is_word: np.ndarray) -> np.ndarray:
    inputs = {"input_ids": tokens, "attention_mask": is_word, "token_type_ids": np.zeros_like(tokens)}
    return session.run(None, {name: array.astype(np.int64) for name, array in inputs.items()})[0]


def warm_up(call, seconds: float) -> None:
    """Long enough for each kind of call to have been tried in NumPy and in the kernel, builds aside."""
    quickest, calls = float("inf"), 0
    while calls * quickest < seconds or calls < 3:
        started = time.perf_counter()
        call()
        quickest, calls = min(quickest, time.perf_counter() - started), calls + 1


def print_profile(encoder: Encoder, batch: tuple[np.ndarray, np.ndarray], passes: int = 7) -> None:
    """The median time of each of a layer's five calls."""
    times: dict[str, list[float]] = defaultdict(list)

    def timed(name, function, *args):
        started = time.perf_counter()
        result = function(*args)
        times[name].append(time.perf_counter() - started)
        return result

    linear, attend = encoder.linear, encoder.attend
    encoder.linear = lambda x, layer, name, *then: timed(name, linear, x, layer, name, *then)
    encoder.attend = partial(timed, "attention", attend)
    time.sleep(0.2)
    for _ in range(passes):
        timed("whole pass", encoder, *batch)
    del encoder.linear, encoder.attend
    print_table(
        ("Call", "ms"), [(name, f"{statistics.median(each) * 1e3:.3f}") for name, each in times.items()]
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default=MODEL, help="a name on Hugging Face, or a folder")
    parser.add_argument("--onnx", default=ONNX_MODEL, help="the same model's name there, or its .onnx file")
    parser.add_argument("--shapes", nargs="+", default=["16x128", "1x32"], help="sentences x tokens")
    parser.add_argument("--padded", action="store_true", help="sentences of unequal length")
    parser.add_argument("--profile", action="store_true", help="also time each of a layer's calls")
    parser.add_argument("--warm-seconds", type=float, default=3.0)
    args = parser.parse_args()

    config, weights, _ = load(args.model)
    ours, numpys = Encoder(config, weights), NumpyEncoder(config, weights)
    onnx_file = args.onnx if Path(args.onnx).is_file() else hf_hub_download(args.onnx, "onnx/model.onnx")
    session = onnxruntime.InferenceSession(onnx_file, providers=["CPUExecutionProvider"])
    print(f"{describe_machine()}; ONNX Runtime {onnxruntime.__version__}\n")

    rows, figures = [], []
    for shape in args.shapes:
        batch = batch_of(shape, config["vocab_size"], args.padded)
        contestants = {
            "dselect": partial(ours, *batch),
            "ONNX Runtime": partial(run_onnx, session, *batch),
            "NumPy": partial(numpys, *batch),
        }
        warm_up(contestants["dselect"], args.warm_seconds)
        error = np.abs(ours(*batch) - run_onnx(session, *batch)).max()
        seconds = interleaved(contestants, turn_seconds=0.4, warm_up=False)
        rows.append((shape, *(f"{each * 1e3:.2f}" for each in seconds.values())))
        figures += [
            Figure(
                f"{shape} tokens, over {peer}", seconds[peer] / seconds["dselect"], TARGETS.get((shape, peer))
            )
            for peer in ("ONNX Runtime", "NumPy")
        ]
        figures.append(
            Figure(f"{shape} tokens, largest difference from ONNX Runtime", error, None, TOLERANCE, "")
        )
        if args.profile:
            print_profile(ours, batch)
    print_table(("Tokens", *(f"{name}, ms" for name in contestants)), rows)
    return 0 if print_figures(figures) else 1


if __name__ == "__main__":
    sys.exit(main())
