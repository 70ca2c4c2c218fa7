"""A BERT sentence encoder in five calls a layer: four fused products, and attention.

    python examples/sentence_encoder.py    # on small random weights
    python examples/sentence_encoder.py --model sentence-transformers/all-MiniLM-L6-v2 [SENTENCE ...]

It needs SciPy. Real weights come from Hugging Face or a folder, and also need

    pip install huggingface_hub safetensors "tokenizers>=1"
"""

import argparse
import json
import math
from pathlib import Path

import numpy as np
from scipy.special import erf

from dselect.attention import attention
from dselect.gemm import matmul, resident

SENTENCES = ("A man is eating bread.", "Somebody is having a meal.", "The train left an hour late.")
FILES = ("config.json", "model.safetensors", "tokenizer.json")


def gelu(x):
    return 0.5 * x * (1 + erf(x * math.sqrt(0.5)))


class Encoder:
    """`config` and `weights` are as Hugging Face saves a `BertModel`."""

    def __init__(self, config, weights):
        self.config = config
        self.weights = {name.removeprefix("bert."): np.asarray(w, np.float32) for name, w in weights.items()}
        self.layers = [f"encoder.layer.{index}" for index in range(config["num_hidden_layers"])]
        self.linears = {}
        for layer in self.layers:
            self.add_linear(
                layer, "qkv", "attention.self.query", "attention.self.key", "attention.self.value"
            )
            self.add_linear(layer, "mix", "attention.output.dense")
            self.add_linear(layer, "up", "intermediate.dense")
            self.add_linear(layer, "down", "output.dense")

    def add_linear(self, layer, name, *parts):
        """Linear layers that share their input, side by side. A resident is packed once for each device."""
        weight = np.concatenate([self.weights.pop(f"{layer}.{part}.weight") for part in parts])
        bias = np.concatenate([self.weights.pop(f"{layer}.{part}.bias") for part in parts])
        self.linears[layer, name] = resident(np.ascontiguousarray(weight.T)), bias

    def linear(self, x, layer, name, then=lambda z: z):
        weight, bias = self.linears[layer, name]
        return matmul(x, weight, epilogue=lambda z: then(z + bias))

    def attend(self, q, k, v, padding):
        return attention(q, k, v, score=None if padding is None else lambda scores: scores + padding)

    def norm(self, x, name):
        centred = x - x.mean(axis=-1, keepdims=True)
        variance = (centred * centred).mean(axis=-1, keepdims=True)
        scaled = centred * (1 / np.sqrt(variance + self.config["layer_norm_eps"]))
        return scaled * self.weights[f"{name}.LayerNorm.weight"] + self.weights[f"{name}.LayerNorm.bias"]

    def block(self, x, layer, batch, padding):
        """`x` has a row for each token of the batch."""
        heads = self.config["num_attention_heads"]
        qkv = self.linear(x, layer, "qkv").reshape(batch, -1, 3, heads, x.shape[-1] // heads)
        attended = self.attend(*qkv.transpose(2, 0, 3, 1, 4), padding).transpose(0, 2, 1, 3).reshape(x.shape)
        y = self.linear(attended, layer, "mix", lambda z: self.norm(z + x, f"{layer}.attention.output"))
        hidden = self.linear(y, layer, "up", gelu)
        return self.linear(hidden, layer, "down", lambda z: self.norm(z + y, f"{layer}.output"))

    def __call__(self, tokens, is_word):
        """The last hidden state of each token. Both arguments are (sentences, length); padding is no word."""
        x = self.weights["embeddings.word_embeddings.weight"][tokens]
        positions = self.weights["embeddings.position_embeddings.weight"][: tokens.shape[1]]
        x += positions + self.weights["embeddings.token_type_embeddings.weight"][0]
        x = self.norm(x.reshape(tokens.size, -1), "embeddings")
        padding = None if is_word.all() else np.where(is_word, 0, -np.inf).astype(np.float32)[:, None, None]
        for layer in self.layers:
            x = self.block(x, layer, len(tokens), padding)
        return x.reshape(*tokens.shape, -1)

    def embed(self, tokens, is_word):
        """A unit vector for each sentence: the direction of the mean of its words."""
        sums = (self(tokens, is_word) * is_word[..., None]).sum(axis=1)
        return sums / np.linalg.norm(sums, axis=-1, keepdims=True)


class NumpyEncoder(Encoder):
    """The same without dselect, to check against."""

    def linear(self, x, layer, name, then=lambda z: z):
        weight, bias = self.linears[layer, name]
        return then(x @ weight.get() + bias)

    def attend(self, q, k, v, padding):
        scores = q * q.shape[-1] ** -0.5 @ k.mT
        if padding is not None:
            scores += padding
        weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
        return weights @ v / weights.sum(axis=-1, keepdims=True)


def load(model):
    """A model's configuration, weights and tokenizer's file, by its name on Hugging Face or its folder."""
    from safetensors.numpy import load_file

    if Path(model).is_dir():
        paths = [Path(model, name) for name in FILES]
        if missing := [path.name for path in paths if not path.is_file()]:
            raise SystemExit(f"{model} lacks {', '.join(missing)}: save the model there with its tokenizer")
    else:
        from huggingface_hub import hf_hub_download

        paths = [Path(hf_hub_download(model, name)) for name in FILES]
    config = json.loads(paths[0].read_bytes())
    if (kind := (config.get("model_type"), config.get("hidden_act"))) != ("bert", "gelu"):
        raise SystemExit(f"{model} has model_type and hidden_act {kind}; this runs only ('bert', 'gelu')")
    return config, load_file(paths[1]), paths[2]


def tokenize(tokenizer_file, sentences, most_tokens):
    from tokenizers import Tokenizer, Truncation

    tokenizer = Tokenizer.from_file(str(tokenizer_file)).compile()
    encodings = tokenizer.encode_batch(list(sentences), padding=None, truncation=Truncation(most_tokens))
    return [encoding.ids for encoding in encodings]


def padded(sentences):
    """Lists of tokens as one array, and which of its entries are words."""
    lengths = np.array([len(tokens) for tokens in sentences])
    is_word = np.arange(lengths.max()) < lengths[:, None]
    tokens = np.zeros(is_word.shape, int)
    tokens[is_word] = np.concatenate(sentences)
    return tokens, is_word


def random_model(width=64, layers=2, vocabulary=256, length=512):
    config = {"num_hidden_layers": layers, "num_attention_heads": 4, "layer_norm_eps": 1e-12}
    shapes = {
        f"embeddings.{name}_embeddings": (count, width)
        for name, count in (("word", vocabulary), ("position", length), ("token_type", 2))
    }
    shapes["embeddings.LayerNorm"] = (width,)
    for layer in (f"encoder.layer.{index}" for index in range(layers)):
        for name in "self.query", "self.key", "self.value", "output.dense":
            shapes[f"{layer}.attention.{name}"] = width, width
        shapes[f"{layer}.intermediate.dense"] = 4 * width, width
        shapes[f"{layer}.output.dense"] = width, 4 * width
        shapes[f"{layer}.attention.output.LayerNorm"] = shapes[f"{layer}.output.LayerNorm"] = (width,)
    normal, weights = np.random.default_rng(0).normal, {}
    for name, shape in shapes.items():
        weights[f"{name}.weight"] = normal(name.endswith("LayerNorm"), shape[-1] ** -0.5, shape)
        weights[f"{name}.bias"] = normal(0, 0.1, shape[0])
    return config, weights


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", help="a name on Hugging Face, or a folder with " + ", ".join(FILES))
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    args = parser.parse_args()
    if args.model:
        config, weights, tokenizer_file = load(args.model)
        batch = padded(tokenize(tokenizer_file, args.sentences, config["max_position_embeddings"]))
    else:
        print("The weights are random, so the similarities mean nothing. Pass --model for real ones.")
        config, weights = random_model()
        batch = padded([[0, *sentence.encode()[:100]] for sentence in args.sentences])

    vectors = Encoder(config, weights).embed(*batch)
    np.testing.assert_allclose(vectors, NumpyEncoder(config, weights).embed(*batch), atol=1e-5)
    print("The embeddings match NumPy's. Similarity to the first sentence:")
    for sentence, similarity in zip(args.sentences, vectors @ vectors[0], strict=True):
        print(f"{similarity:6.2f}  {sentence!r}")


if __name__ == "__main__":
    main()
