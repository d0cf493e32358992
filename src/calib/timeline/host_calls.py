"""The host calls that order a trace's work: launches, waits, synchronisations and the ends of step markers."""

import polars as pl

from calib.warehouse.columns import TEXT, WHOLE, conform

# In the names of CUDA's and HIP's runtimes and drivers. The first match counts.
_KINDS = {
    "stream_wait": "StreamWaitEvent",
    "device_sync": "(?:Device|Ctx|Thread)Synchronize",
    "sync": "Synchronize",
    "memory": "Memcpy|Free|Malloc|HostAlloc",  # these may wait for the device, or not
}
_UNBLOCKED_QUANTILE = 0.1
# A call that can block may do so every time. Its own work is taken to last no longer than this.
_LONGEST_OWN_NS = {"device_sync": 5_000, "sync": 5_000, "memory": 20_000}
_COLUMNS = {
    **dict.fromkeys(("name", "kind", "part", "thread"), TEXT),
    **dict.fromkeys(("start_ns", "end_ns", "own_ns", "step", "work", "label_id"), WHOLE),
    **dict.fromkeys(("device_index", "own_stream", "waited_stream", "recorded_ns"), WHOLE),
}
_start, _end, _kind = pl.col("start_ns"), pl.col("end_ns"), pl.col("kind")


def host_calls(events: pl.DataFrame, work: pl.DataFrame, span_ns: tuple[int, int]) -> pl.DataFrame:
    """The calls in order, each with its `kind`, and `own_ns`: what such a call takes when it doesn't block.

    A CPU's operators are calls too, whose `work` is their row of `work`. A trace with no markers gets one around its
    whole span.
    """
    events = events.with_columns(pl.col("label_id").cast(WHOLE))
    if "thread" in work.columns:
        calls = work.select(
            "name", "part", "thread", _start, _end, kind=pl.lit("operator"), work=pl.int_range(pl.len())
        )
    else:
        calls = _runtime_calls(events, work)
    markers = events.filter(role="step").group_by("step").agg(pl.col("name", "thread").min(), _start.min(), _end.max())
    if markers.is_empty():
        busiest = calls["thread"].mode().min() or "host"
        whole = {"name": "trace", "thread": busiest, "start_ns": span_ns[0], "end_ns": span_ns[1]}
        markers = pl.DataFrame([whole])
    parts = (
        markers.with_columns(end_ns=_start, kind=pl.lit("step_start")),
        calls,
        markers.with_columns(start_ns=_end, kind=pl.lit("step_end")),
    )
    ordered = pl.concat(conform(part, _COLUMNS).select(*_COLUMNS) for part in parts)
    return ordered.sort(_start, _end, "step", maintain_order=True).with_columns(pl.col("part").fill_null("host"))


def _runtime_calls(events: pl.DataFrame, work: pl.DataFrame) -> pl.DataFrame:
    launches = work.select(label_id=pl.col("launch_label_id").cast(WHOLE), start_ns="launch_ns", launches=True).unique()
    named = [pl.when(pl.col("name").str.contains(pattern)).then(pl.lit(kind)) for kind, pattern in _KINDS.items()]
    usual_ns = (_end - _start).quantile(_UNBLOCKED_QUANTILE, "lower").over("name")
    calls = (
        events.filter(role="launch")
        .join(launches, on=("label_id", "start_ns"), how="left")
        .with_columns(kind=pl.coalesce(*named, pl.when("launches").then(pl.lit("launch"))))
        .drop_nulls("kind")
        # Threads such as NCCL's watchdog neither give the device work nor wait for it.
        .filter((pl.col("launches") | _kind.str.ends_with("sync")).any().over("thread"))
        .with_columns(own_ns=pl.min_horizontal(usual_ns, _kind.replace_strict(_LONGEST_OWN_NS, default=None)))
        .sort("start_ns", "end_ns", "label_id")
    )
    # NCCL orders its own internal streams while it launches a collective. Those waits hold up no other work.
    ranges = events.filter(role="annotation").select("thread", _start, range_end_ns=_end).sort("start_ns")
    calls = calls.join_asof(ranges, on="start_ns", by="thread", check_sortedness=False)
    internal = (_kind == "stream_wait") & (_end <= pl.col("range_end_ns")) & pl.col("recorded_ns").is_null()
    return calls.filter(~internal.fill_null(False))


def in_launch_order(work: pl.DataFrame, calls: pl.DataFrame) -> pl.DataFrame:
    """Device work with its `launch`, a row of `calls`, and its `turn`: the call after which it joins its stream.

    They differ only for work that has no launch, or whose launch raced with another thread's.
    """
    launches = calls.select(launch_label_id="label_id", launch_ns=_start, launch=pl.int_range(pl.len()))
    rows = work.with_columns(pl.col("launch_label_id").cast(WHOLE), work=pl.int_range(pl.len())).join(
        launches.unique(("launch_label_id", "launch_ns"), keep="first"),
        on=("launch_label_id", "launch_ns"),
        how="left",
        maintain_order="left",
    )
    latest = calls["start_ns"].search_sorted(work["start_ns"], side="right").cast(WHOLE) - 1
    during = calls["end_ns"].gather(latest) > work["start_ns"]  # that call may be waiting for it
    rows = rows.with_columns(turn=pl.coalesce("launch", pl.lit((latest - during.cast(WHOLE)).clip(lower_bound=-1))))
    turn = pl.when(pl.col("launch").is_null()).then(pl.min_horizontal("turn", pl.col("launch").backward_fill()))
    return rows.with_columns(turn=turn.otherwise("turn").cum_max().over("device_index", "stream"))
