"""The transformers to measure: an even spread over the shapes of real LLMs, cut to what one device can train."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Literal

from calib.measure.spread import between, halton, pick, rounded

Mlp = Literal["gelu", "swiglu"]

MAX_CONFIGURATIONS = 200
LAYERS = 2  # layers repeat, so a deeper model would only run the same shapes more often

# From the smallest models in use to Llama 3 405B. The smaller vocabularies are a tensor-parallel rank's part.
WIDTHS = (256, 16_384)
VOCABULARIES = (4096, 262_144)
SEQUENCE_LENGTHS = (128, 8192)
MICRO_BATCHES = (1, 16)
MLP_RATIOS = (2.5, 5.0)
HEAD_SIZES = (64, 64, 80, 96, 128, 128, 128, 256)  # repeated as they are common
QUERIES_PER_KV_HEAD = (1, 1, 2, 4, 8)
MLP_MATRICES: dict[Mlp, int] = {"gelu": 2, "swiglu": 3}
ALIGNMENT = 128  # real widths and vocabularies are padded to suit the kernels
SEQUENCE_ALIGNMENT = 64

STATE_BYTES_PER_PARAM = 20  # weights, gradients and AdamW's two moments in 32 bits, and autocast's copies
BYTES_PER_ACTIVATION = 4
LOGIT_COPIES = 4  # logits, their log-softmax, and the gradients of both
HIDDEN_COPIES = 12  # of the residual stream's size, kept by each layer for its backward pass


@dataclass(frozen=True, slots=True, kw_only=True)
class Decoder:
    """A dense transformer whose head is tied to its embedding, in the run tables' words."""

    n_layers: int
    d_model: int
    n_heads: int
    n_kv_heads: int
    d_ff: int
    mlp: Mlp
    vocab_size: int

    @property
    def head_size(self) -> int:
        """The width of one attention head."""
        return self.d_model // self.n_heads

    @property
    def weights(self) -> int:
        """Those of all its matrices."""
        layer = 2 * (self.n_heads + self.n_kv_heads) * self.head_size + MLP_MATRICES[self.mlp] * self.d_ff
        return self.d_model * (self.n_layers * layer + self.vocab_size)


@dataclass(frozen=True, slots=True, kw_only=True)
class Configuration:
    """A model and its micro-batch."""

    architecture: Decoder
    seq_len: int
    micro_batch: int

    @property
    def name(self) -> str:
        """The shape, fit for a file's name."""
        model = self.architecture
        layer = f"d{model.d_model}-h{model.n_heads}-kv{model.n_kv_heads}-{model.mlp}{model.d_ff}"
        return f"{layer}-v{model.vocab_size}-s{self.seq_len}-b{self.micro_batch}"

    @property
    def tokens(self) -> int:
        """Of one step."""
        return self.seq_len * self.micro_batch

    @property
    def step_flops(self) -> float:
        """Forward and backward."""
        model = self.architecture
        return 6.0 * self.tokens * (model.weights + model.n_layers * model.d_model * self.seq_len)

    @property
    def memory_bytes(self) -> float:
        """A generous estimate of a step's peak."""
        model = self.architecture
        layer = HIDDEN_COPIES * model.d_model + (MLP_MATRICES[model.mlp] + 1) * model.d_ff
        activations = self.tokens * (model.n_layers * layer + LOGIT_COPIES * model.vocab_size)
        return float(STATE_BYTES_PER_PARAM * model.weights + BYTES_PER_ACTIVATION * activations)


def catalogue(count: int, *, memory_bytes: float, step_flops: float) -> list[Configuration]:
    """Up to `count` configurations within two limits. Any start of the list is as evenly spread as the whole."""
    candidates = (_configuration(*point) for point in halton(8))
    fitting = (each for each in candidates if each.memory_bytes <= memory_bytes and each.step_flops <= step_flops)
    return list(islice(_distinct(fitting), count))


def _distinct(configurations: Iterator[Configuration]) -> Iterator[Configuration]:
    seen = set()
    for configuration in configurations:
        if configuration not in seen:
            seen.add(configuration)
            yield configuration


def _configuration(
    width: float, length: float, batch: float, vocabulary: float, head: float, sharing: float, ratio: float, mlp: float
) -> Configuration:
    """The configuration at a point of the unit cube."""
    head_size, queries = pick(HEAD_SIZES, head), pick(QUERIES_PER_KV_HEAD, sharing)
    heads = rounded(between(WIDTHS, width) / head_size, 2)
    d_model = heads * head_size
    architecture = Decoder(
        n_layers=LAYERS,
        d_model=d_model,
        n_heads=heads,
        n_kv_heads=heads // math.gcd(heads, queries),
        d_ff=rounded(d_model * between(MLP_RATIOS, ratio), ALIGNMENT),
        mlp=pick(list(MLP_MATRICES), mlp),
        vocab_size=rounded(between(VOCABULARIES, vocabulary), ALIGNMENT),
    )
    seq_len = rounded(between(SEQUENCE_LENGTHS, length), SEQUENCE_ALIGNMENT)
    return Configuration(architecture=architecture, seq_len=seq_len, micro_batch=round(between(MICRO_BATCHES, batch)))
