"""Small outputs of nccl-tests, with bandwidths worked out as its documentation gives them."""

import json

from calib.ingest import nccl
from calib.ingest.content import Content
from calib.ingest.reading import ReadOptions

DEVICE = "NVIDIA H100 80GB HBM3"
MIB = 1 << 20
TIMES = {MIB: (40.5, 39.25), 4 * MIB: (81.0, 79.5), 16 * MIB: (250.75, 248.0)}
ALL_TIMES = [time for pair in TIMES.values() for time in pair]
# Program: redop, root, whether it is sharded, and busbw over algbw for n ranks.
PROGRAMS = {
    "all_reduce": ("sum", -1, False, lambda n: 2 * (n - 1) / n),
    "all_gather": ("none", -1, True, lambda n: (n - 1) / n),
    "reduce_scatter": ("sum", -1, True, lambda n: (n - 1) / n),
    "alltoall": ("none", -1, True, lambda n: (n - 1) / n),
    "gather": ("none", 0, True, lambda n: (n - 1) / n),
    "broadcast": ("none", 0, False, lambda n: 1),
    "reduce": ("sum", 0, False, lambda n: 1),
    "sendrecv": ("sum", -1, False, lambda n: 1),
}
OLD_COLUMNS = {
    "all_reduce": ["redop"],
    "reduce_scatter": ["redop"],
    "alltoall": ["redop"],
    "broadcast": ["root"],
    "reduce": ["redop", "root"],
}
FOOTER = ["# Out of bounds values : 0 OK", "# Avg bus bandwidth    : 61.5", "#"]


def settings(gpus=1, rest="agg iters: 1 validation: 1 graph: 0"):
    return f"# nThread 1 nGpus {gpus} minBytes 8 maxBytes 16777216 step: 4(factor) warmup iters: 5 iters: 20 {rest}"


def rank_lines(hosts, groups=1):
    return [
        f"#  Rank {rank:2} Group {rank % groups:2} Pid   77{rank} on {host:>10} device  0 [0000:1b:00] {DEVICE}"
        for rank, host in enumerate(hosts)
    ]


def header(columns=("redop", "root"), check="#wrong", time="time"):
    half = f"  {time}   algbw   busbw {check}"
    return [
        "#                          out-of-place                       in-place",
        f"#       size         count      type   {'   '.join(columns)}{half}{half}",
        "#        (B)    (elements)               (us)  (GB/s)  (GB/s)            (us)  (GB/s)  (GB/s)",
    ]


def half(size, time_us, factor=1.5, check="0"):
    algbw = size / time_us / 1000
    return f"  {time_us:7.2f}  {algbw:6.2f}  {algbw * factor:6.2f}  {check:>5}"


def pieces(program="all_reduce", ranks=4, times=TIMES, validation=True, old=False):
    """Each row as the three pieces in which it is printed."""
    redop, root, sharded, factor = PROGRAMS[program]
    check = ("2e-07" if old else "0") if validation else "N/A"
    checks = (check, "N/A" if program in ("alltoall", "sendrecv") else check)
    cells = {"redop": "" if old and redop == "none" else redop, "root": root}
    middle = "".join(f"{cells[name]:>8}" for name in (OLD_COLUMNS.get(program, []) if old else cells))
    return [
        [
            f"{size:12}  {size // 4 // (ranks if sharded else 1):12}     float{middle}",
            *(half(size, time, factor(ranks), verdict) for time, verdict in zip(pair, checks, strict=True)),
        ]
        for size, pair in times.items()
    ]


def lines(program="all_reduce", hosts=("ash", "ash", "elm", "elm"), banner=True, old=False, rows=None, **table):
    rows = rows or ["".join(row) for row in pieces(program, len(hosts), old=old, **table)]
    return [
        *([f"# Collective test starting: {program}_perf"] if banner else []),
        settings(),
        "# Using devices",
        *rank_lines(hosts),
        *(header(OLD_COLUMNS.get(program, []), "error") if old else header()),
        *rows,
        *FOOTER,
    ]


def log(*args, **kwargs):
    return text(lines(*args, **kwargs))


def text(some_lines):
    return "\n".join(some_lines) + "\n"


SECRET = "hunter2-very-private"


def report(**changes):
    def timing(size, time):
        return {"time": time, "alg_bw": size / time / 1000, "bus_bw": size / time / 1000 * 7 / 8, "nwrong": 0.0}

    results = [
        {"size": size, "count": size // 16, "type": "half", "redop": "none", "root": "    -1"}
        | {"out_of_place": timing(size, pair[0]), "in_place": timing(size, pair[1])}
        for size, pair in TIMES.items()
    ]
    devices = [{"rank": 0, "group": 0, "hostname": host, "device_info": DEVICE} for host in ("elm", "ash")]
    whole = {
        "version": 3,
        "start_time": "2026-03-02 08:15:00",
        "args": ["/opt/build/all_gather_perf_mpi", "-g", "2"],
        "env": [f"TOKEN={SECRET}"],
        "nccl_version": 22902,
        "config": {"nthreads": 2, "ngpus": 2, "blocking_collectives": "false", "devices": devices},
        "results": results,
        "out_of_bounds": {"count": 0, "okay": "true"},
    }
    return json.dumps(whole | changes)


# A build with MPI writes the node count (2) without naming it in the header.
RCCL_CSV = """numCycle,collective,ranks,rankspernode,gpusperrank,size,type,redop,inplace,time,algbw,busbw,#wrong
0,"AllReduce",2,8,4,2,1048576,"half","sum",0,52.430000,19.999542,37.499141,"0"
0,"AllReduce",2,8,4,2,1048576,"half","sum",1,50.000000,20.971520,39.321600,"12"
0,"AllReduce",2,8,4,2,4194304,"half","sum",0,104.860000,39.999085,74.998284,"N/A"
"""
RCCL_JSON = json.dumps(
    [
        {"numCycle": 0, "name": "AllReduce", "nodes": 2, "ranks": 8, "ranksPerNode": 4, "gpusPerRank": 2, "size": size}
        | {"type": "half", "redop": "sum", "inPlace": in_place, "time": time}
        | {"algBw": size / time / 1000, "busBw": size / time / 1000 * 30 / 16, "wrong": wrong}
        for size, in_place, time, wrong in [(MIB, 0, 52.43, "0"), (MIB, 1, 50.0, "12"), (4 * MIB, 0, 104.86, "N/A")]
    ]
)


def read(folder, content, name="out.log", **options):
    """The reading of some content, saved deep enough for the test's own name to play no part."""
    path = folder / "a/b/c" / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    assert nccl.recognises(Content(path))
    return nccl.read(Content(path), ReadOptions(**options), folder)


def calls(folder, content, name="out.log", **options):
    return read(folder, content, name, **options).tables["measurements"]


def only(frame, *columns):
    """The one value that some columns hold in every row."""
    (values,) = set(frame.select(columns).rows())
    return values if len(columns) > 1 else values[0]
