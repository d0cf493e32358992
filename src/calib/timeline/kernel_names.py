"""Kernel names: which of two builds' names mean the same kernel, and short forms that stay distinct."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import lru_cache
from itertools import zip_longest

import polars as pl

_LINKER_SUFFIX = re.compile(r"(?: \[clone [^]]*\]|\.kd|\.llvm\.\d+)+$")
_DTYPE_RUN = r"(?:b?f(?:8|16|32|64))+"  # `bf16bf16` is valid hexadecimal
# What differs between two builds of one kernel, and what takes its place. In order.
_BUILD_MARKS = tuple(
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"\(anonymous namespace\)::|\d*_GLOBAL__N__?[0-9a-f]{8}_\d+_\w+?_cu_[0-9a-f]{8}(?:_\d+(?=::))?(?:::)?", ""),
        (r"(?<=\))#\d+(?=\})|(?<=\$_)\d+", ""),  # lambdas are numbered by their place in the source
        (r"\b(?:at::detail::Array|std::array)<", "array<"),
        (r"(?<=\d)u?l{0,2}(?=[,>])", ""),
        (r"(?<=>) (?=>)", ""),
        (r"(?<=[a-z0-9])_0[cde]*1[cde]*(?:\d+[cde]*)*[cde]\d*$", ""),  # Triton 2 appends its arguments' divisibility
        (rf"(?<!triton_)_(?!{_DTYPE_RUN}(?:_|\b))(?:0x)?(?=[a-f]*\d)(?=\d*[a-f]|\d{{10}})[0-9a-f]{{8,}}(?=_|\b)", ""),
        (r"^((?:triton|cutlass_fused|cpp_fused)\w*?)(?:_\d+)+$", r"\1"),  # Inductor
        (r"(nvfuser_\w+?)_f\d+_c\d+_r\d+_g\d+|(CudaCodeGen::kernel)\d+", r"\1\2"),
        (r"^(\w*fusion\w*?)(?:[._]+\d+)+$", r"\1"),  # XLA
    )
)

# Templates that run any functor. Their arguments say what the kernel does.
_LAUNCHER = re.compile(r"(?:\w*elementwise|reduce|multi_tensor_apply|device)_kernel\w*|Kernel2?|kentry")
_PLUMBING = re.compile(
    r"true|false|const|unsigned|char|void|operator|lambda|array|Array|TensorIterator\w*|gpu_kernel_impl\w*|Scalar"
    r"|\w*OffsetCalculator|(?:Load|Store)With\w*|func_wrapper_t|ReduceOp|(?:[AB]?Unary|Binary)Functor|TensorList\w*"
)
_UNQUALIFIED = re.compile(r"\b[A-Za-z_]\w*\b(?!::)")
_IDENTIFIER_LENGTH = re.compile(r"(?<![\dSE])(?<!L[a-z])(?<!DF)[1-9]\d*(?=[A-Za-z_])")  # no literal or back reference
_INDEX_TYPES = re.compile(r"\{lambda\(int(?:, bool)?\)#\d\}>$|unsigned int")
_TOKEN = re.compile(r"[^\W_]+")
_MANGLED_TOKEN = re.compile(r"[a-zA-Z][a-z]+|\d+")


def _without_parameters(name: str) -> str:
    """A C++ function's name without its return type and parameters. `Memset (Device)` is not one."""
    name = _LINKER_SUFFIX.sub("", name)
    if not name.endswith(")"):
        return name.removeprefix("void ")
    depth = 0
    for at in range(len(name) - 1, 0, -1):
        depth += (name[at] == ")") - (name[at] == "(")
        if depth == 0:
            bare = name if name[at - 1] == " " else name[:at]
            return re.sub(r"^void |^std::enable_if<.*?>::type ", "", bare)
    return name


@lru_cache(maxsize=2**16)
def kernel_key(name: str) -> str:
    """A kernel's name without the numbering, hashes and parameters that change from one build to the next."""
    name = _without_parameters(name)
    for pattern, replacement in _BUILD_MARKS:
        name = pattern.sub(replacement, name)
    return name


def kernel_keys(names: pl.Series) -> pl.Series:
    """`kernel_key` of a column of names."""
    return _mapped(names, lambda distinct: {name: kernel_key(name) for name in distinct})


def shorten(names: pl.Series, width: int) -> pl.Series:
    """`short_names` of a column of names."""
    return _mapped(names, lambda distinct: short_names(distinct, width))


def _mapped(names: pl.Series, mapping: Callable[[list[str]], dict[str, str]]) -> pl.Series:
    return names.cast(pl.String).replace(mapping(names.drop_nulls().unique(maintain_order=True).to_list()))


def short_names(names: Iterable[str], width: int) -> dict[str, str]:
    """For each name of a kernel or operator, one of at most `width` characters. Different names stay different."""
    starts = {name: _cut(name if len(name) <= width else _gist(name), width) for name in names}
    short = dict(starts)
    # A tail takes the place of part of the start, which may have been what set the name apart from a third.
    for alike_in in (starts.get, lambda name: starts[name][: width // 2]):
        clashing = {alike_in(name) for group in _groups(short, short.get) if len(group) > 1 for name in group}
        for group in _groups([name for name in starts if alike_in(name) in clashing], alike_in):
            for name, tail in _tails(group, width // 2).items():
                short[name] = starts[name].partition("…")[0][: width - len(tail)] + tail if tail else starts[name]
    taken: set[str] = set()
    for name, label in short.items():
        copy = 1
        while short[name] in taken:
            copy += 1
            short[name] = f"{label[: width - len(str(copy)) - 2]} #{copy}"
        taken.add(short[name])
    return short


def _groups(names: Iterable[str], key: Callable[[str], str | None]) -> Iterable[list[str]]:
    groups: dict[str | None, list[str]] = defaultdict(list)
    for name in names:
        groups[key(name)].append(name)
    return groups.values()


def _cut(text: str, width: int) -> str:
    """A library's name ends with its tile and layout, and Inductor's with its number, so those lose their middle."""
    if len(text) <= width:
        return text
    kept = 0 if "<" in text or text.startswith("Cijk") else 2 * width // 5
    return f"{text[: width - kept - 1]}…{text[len(text) - kept :]}"


def _tails(group: list[str], width: int) -> dict[str, str]:
    """For names that start alike: each from where it parts from the last other, or if need be, every word that does."""
    marks = _differences({name: _tokens(name) for name in group})
    onwards = {
        name: "".join(f"…{_rest_of_word(mark)}" for mark in own[-1:])[:width].rstrip("_") for name, own in marks.items()
    }
    if len(set(onwards.values())) == len(group):
        return onwards
    every = {name: "".join(f"…{mark[0]}" for mark in own) for name, own in marks.items()}
    return {name: tail if len(tail) <= width else "…" + tail[-width:].lstrip("…") for name, tail in every.items()}


def _tokens(name: str) -> list[re.Match[str]]:
    return list((_MANGLED_TOKEN if name.startswith("_Z") else _TOKEN).finditer(name.removeprefix("void ")))


def _rest_of_word(token: re.Match[str]) -> str:
    return token[0] if token.re is _MANGLED_TOKEN else re.split(r"\W", token.string[token.start() :])[0]


def _differences(tokens: dict[str, list[re.Match[str]]]) -> dict[str, list[re.Match[str]]]:
    """For each name, the words at which it parts from the others."""
    for words in zip_longest(*tokens.values()):
        branches: dict[str | None, dict[str, list[re.Match[str]]]] = defaultdict(dict)
        for word, (name, own) in zip(words, tokens.items(), strict=True):
            branches[word[0] if word else None][name] = own
        if len(branches) > 1:
            later = {name: marks for branch in branches.values() for name, marks in _differences(branch).items()}
            return {name: [word] * bool(word) + later[name] for word, name in zip(words, tokens, strict=True)}
    return {name: [] for name in tokens}


def _gist(name: str) -> str:
    """A name with what says most first: no namespaces, parameters or numeric template arguments."""
    bare = _without_parameters(name).replace("(anonymous namespace)::", "")
    if bare.startswith("_Z"):
        bare = _demangled(bare)
    if "<" not in bare:
        bare = re.sub(r"_warp(?:group)?size\w+", "", bare)
        return re.sub(r"^Cijk_(A[a-z]+_B[a-z]+)_\w*?(MT\d+x\d+x\d+)", r"Cijk_\2_\1", bare)  # Tensile's tile comes late
    identifiers = dict.fromkeys(_UNQUALIFIED.findall(_INDEX_TYPES.sub("", bare)))
    words = [word for word in identifiers if not _PLUMBING.fullmatch(word)]
    if len(words) < 2:
        return words[0] if words else bare
    function, *arguments = words
    if not _LAUNCHER.fullmatch(function):
        return f"{function}<{', '.join(arguments)}>"
    work = next((word for word in arguments if re.search(r"[a-z][A-Z_]|[A-Z]{2}.*_", word)), arguments[0])
    types = ", ".join(word for word in arguments if word != work)
    return f"{work}<{types}> {function.removesuffix('_kernel')}" if types else work


def _demangled(name: str) -> str:
    """The function and the identifiers in the template arguments of a name that the profiler left mangled."""
    scope: list[str] = []
    arguments: list[str] = []
    at = end_of_scope = len("_ZN") if name.startswith("_ZN") else len("_Z")
    while found := _IDENTIFIER_LENGTH.search(name[at:]):
        start = at + found.end()
        in_scope = at + found.start() == end_of_scope
        at = start + int(found[0])
        (scope if in_scope else arguments).append(name[start:at])
        end_of_scope = at if in_scope else end_of_scope
    return f"{scope[-1]}<{', '.join(arguments)}>" if scope else name
