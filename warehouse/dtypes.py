"""Element types: their stored names, sizes and spellings."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Dtype:
    """An element type, and the datasheet peak that its arithmetic runs at."""

    element_bytes: float
    peak: str
    spellings: tuple[str, ...] = ()


DTYPES = {
    "fp64": Dtype(8, "fp64", ("double", "float64", "f64")),
    "fp32": Dtype(4, "fp32", ("float", "float32", "f32")),
    "tf32": Dtype(4, "tf32", ("tensorfloat32",)),
    "fp16": Dtype(2, "fp16", ("half", "float16", "f16", "amp_fp16")),
    "bf16": Dtype(2, "bf16", ("bfloat16", "amp_bf16", "bfloat")),
    "fp8": Dtype(1, "fp8", ("float8", "float8_e4m3fn", "float8_e4m3fnuz", "f8e4m3", "fp8_e4m3", "e4m3", "amp_fp8")),
    "fp8_e5m2": Dtype(1, "fp8", ("float8_e5m2", "float8_e5m2fnuz", "f8e5m2", "e5m2")),
    "fp8_e8m0": Dtype(1, "fp8", ("float8_e8m0fnu",)),  # the scales of block formats
    "fp8_block": Dtype(1, "fp8"),
    "fp4": Dtype(0.5, "fp4", ("float4_e2m1fn_x2",)),
    "nvfp4": Dtype(0.5, "fp4"),
    # Weight-only quantisation stores narrow weights, but multiplies in 16 bits.
    "int8_wo": Dtype(1, "fp16"),
    "int4_wo": Dtype(0.5, "fp16"),
    "sq": Dtype(1, "int8", ("smoothquant",)),
    "int8": Dtype(1, "int8", ("signed char", "char", "i8")),
    "uint8": Dtype(1, "int8", ("unsigned char", "byte", "u8")),
    "int16": Dtype(2, "fp32", ("short", "short int")),
    "uint16": Dtype(2, "fp32", ("unsigned short", "short unsigned int")),
    "int32": Dtype(4, "fp32", ("int", "i32")),
    "uint32": Dtype(4, "fp32", ("unsigned int",)),
    "int64": Dtype(8, "fp64", ("long", "long int", "long long", "__int64", "i64")),
    "uint64": Dtype(8, "fp64", ("unsigned long", "long unsigned int")),
    "bool": Dtype(1, "int8"),
    "complex64": Dtype(8, "fp32", ("complex<float>", "complexfloat")),
    "complex128": Dtype(16, "fp64", ("complex<double>", "complexdouble")),
}
ASSUMED_DTYPE = DTYPES["bf16"]  # sizes the elements of a type that isn't listed
CACHE_SEPARATOR = "_kv_"  # attention with a cache of another type, as in `bf16_kv_fp8`

_BY_SPELLING = {spelling: name for name, dtype in DTYPES.items() for spelling in (name, *dtype.spellings)}


def canonical_dtype(spelling: str) -> str:
    """The stored name of a dtype. An unknown one keeps its own name, in lower case."""
    bare = spelling.strip().lower().removeprefix("c10::").removeprefix("torch.")
    return CACHE_SEPARATOR.join(_BY_SPELLING.get(part, part) for part in bare.split(CACHE_SEPARATOR))


def describe_dtype(name: str | None) -> Dtype:
    """The size and peak of a stored dtype name."""
    return DTYPES.get((name or "").partition(CACHE_SEPARATOR)[0], ASSUMED_DTYPE)
