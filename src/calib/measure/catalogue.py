"""The transformers to measure: an even spread over the shapes of real LLMs, cut to what one device can train."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TypeVar

from calib.forecast.architecture import MLP_MATRICES, Architecture, Mlp

Choice = TypeVar("Choice")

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
MLPS: tuple[Mlp, ...] = ("gelu", "swiglu")
ALIGNMENT = 128  # real widths and vocabularies are padded to suit the kernels
SEQUENCE_ALIGNMENT = 64

STATE_BYTES_PER_PARAM = 20  # weights, gradients and AdamW's two moments in 32 bits, and autocast's copies
BYTES_PER_ACTIVATION = 4
LOGIT_COPIES = 4  # logits, their log-softmax, and the gradients of both
HIDDEN_COPIES = 12  # of the residual stream's size, kept by each layer for its backward pass

_DIMENSIONS = 8
_BLOCK, _MAX_BLOCKS = 1024, 256


@dataclass(frozen=True, slots=True, kw_only=True)
class Configuration:
    """A model and its micro-batch."""

    architecture: Architecture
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
        weights = model.n_layers * model.layer_params + model.vocab_size * model.d_model
        return 6.0 * self.tokens * (weights + model.n_layers * model.d_model * self.seq_len)

    @property
    def memory_bytes(self) -> float:
        """A generous estimate of a step's peak."""
        model = self.architecture
        layer = HIDDEN_COPIES * model.d_model + (MLP_MATRICES[model.mlp] + 1) * model.d_ff
        activations = self.tokens * (model.n_layers * layer + LOGIT_COPIES * model.vocab_size)
        return float(STATE_BYTES_PER_PARAM * model.n_params + BYTES_PER_ACTIVATION * activations)


def catalogue(count: int, *, memory_bytes: float, step_flops: float) -> list[Configuration]:
    """Up to `count` configurations within two limits. Any start of the list is as evenly spread as the whole."""
    fitting = (each for each in _candidates() if each.memory_bytes <= memory_bytes and each.step_flops <= step_flops)
    return list(islice(_distinct(fitting), count))


def _distinct(configurations: Iterator[Configuration]) -> Iterator[Configuration]:
    seen = set()
    for configuration in configurations:
        if configuration not in seen:
            seen.add(configuration)
            yield configuration


def _candidates() -> Iterator[Configuration]:
    """The same on every machine, so that two devices, or two weeks, share shapes to compare."""
    from scipy.stats.qmc import Halton  # slow to import

    sequence = Halton(_DIMENSIONS, scramble=False)
    for _ in range(_MAX_BLOCKS):
        yield from (_configuration(*point) for point in sequence.random(_BLOCK).tolist())


def _configuration(
    width: float, length: float, batch: float, vocabulary: float, head: float, sharing: float, ratio: float, mlp: float
) -> Configuration:
    """The configuration at a point of the unit cube."""
    head_size, queries = _pick(HEAD_SIZES, head), _pick(QUERIES_PER_KV_HEAD, sharing)
    heads = _rounded(_between(WIDTHS, width) / head_size, 2)
    d_model = heads * head_size
    architecture = Architecture(
        n_layers=LAYERS,
        d_model=d_model,
        n_heads=heads,
        n_kv_heads=heads // math.gcd(heads, queries),
        d_ff=_rounded(d_model * _between(MLP_RATIOS, ratio), ALIGNMENT),
        mlp=_pick(MLPS, mlp),
        vocab_size=_rounded(_between(VOCABULARIES, vocabulary), ALIGNMENT),
        tied_embeddings=True,
    )
    seq_len = _rounded(_between(SEQUENCE_LENGTHS, length), SEQUENCE_ALIGNMENT)
    return Configuration(architecture=architecture, seq_len=seq_len, micro_batch=round(_between(MICRO_BATCHES, batch)))


def _between(bounds: tuple[float, float], share: float) -> float:
    low, high = bounds
    return low * math.pow(high / low, share)


def _rounded(value: float, multiple: int) -> int:
    return multiple * max(1, round(value / multiple))


def _pick(choices: Sequence[Choice], share: float) -> Choice:
    return choices[int(share * len(choices))]
