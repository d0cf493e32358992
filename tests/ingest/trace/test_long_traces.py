"""A trace that is read in pieces, through the scratch folder, gives what it gives when it is read at once."""

import json
import random
from contextlib import contextmanager
from pathlib import Path

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

import calib
from calib.ingest import spool
from calib.ingest.spool import SpillStore, Spool, batches_of, slices
from calib.ingest.trace.kineto import columns
from calib.ingest.trace.kineto.packing import Packed
from calib.ingest.trace.nesting import pieces
from calib.warehouse.errors import InputError
from tests.ingest.trace.building import Trace, calls, comms, one_gemm, rank_trace, read_text, shapes, time_by_reason

GEMM = shapes([8, 16], [16, 32])
ATTENTION = shapes([1, 4, 64, 32], [1, 4, 64, 32], [1, 4, 64, 32])


@contextmanager
def little_memory(slice_rows=24):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(columns, "BATCH_EVENTS", 30)
        patch.setattr("calib.ingest.trace.kineto.recognition.CHUNK_BYTES", 4096)
        patch.setattr(spool, "SLICE_ROWS", slice_rows)
        patch.setattr(spool, "MEMORY_BYTES", 500)
        patch.setattr("calib.warehouse.store.sources.INSERT_BYTES", 4000)
        patch.setattr("calib.warehouse.store.sources.ROW_GROUP_ROWS", 50)
        yield


def tangled_trace(seed, *, kernels=True):
    """Two threads whose calls overlap in time, and whose kernels overlap on three streams, in shuffled order."""
    rng, trace = random.Random(seed), rank_trace(0, backend="nccl" if kernels else "gloo")
    for step in range(3):
        began = 1000 * (step + 1)
        trace.step(step, began, 990).annotation("forward", began + 100, 500)
        for tid in (7, 8):
            for at in range(began + tid, began + 900, 100):
                length = rng.choice([40, 100])  # the longer one touches the next call
                name, args = rng.choice([("aten::_scaled_dot_product_flash_attention", ATTENTION), ("aten::sum", GEMM)])
                trace.op(name, at, length, args, tid)
                if rng.random() < 0.5:
                    trace.op("aten::mm", at + 20, 15, GEMM, tid)
                for offset in (5, 25, 38) if kernels else ():
                    trace.launched(at + offset, rng.randint(1, 60), tid=tid, stream=tid)
        if kernels:
            trace.collective(began + 950, 700, comms("allreduce", 100), tid=9)
            trace.op("record_param_comms", began + 10, 5, comms("send", 50), tid=9)
            trace.launched(began + 500, 9, tid=9, name="ncclDevKernel_SendRecv", stream=21)
            numbered = {"Sequence number": step}
            trace.call("_Linear", began, 5000, shapes([8, 8 + step], [4, 8 + step]) | numbered, 10, "gemm", stream=10)
            trace.call("_LinearBackward", began + 900, 9, shapes([4, 8]) | numbered, 11, "gemm", stream=10)
            trace.kernel(began + 1950, 30, cat="gpu_memcpy").kernel(began + 1500, 5)
            trace.launch(began + 970, 9000 + step, "cudaGraphLaunch").kernel(began + 1990, 3, 9000 + step)
        else:
            trace.annotation("gloo:all_reduce", began + 950, 30, shapes([100]), tid=9)
    rng.shuffle(trace.events)
    return trace


@settings(max_examples=8)
@given(seed=st.integers(0, 1000), slice_rows=st.integers(15, 90), kernels=st.booleans())
def test_the_size_of_the_pieces_never_changes_the_tables(tmp_path_factory, seed, slice_rows, kernels):
    trace, folder = tangled_trace(seed, kernels=kernels), tmp_path_factory.mktemp("long")
    at_once = trace.read(folder).tables
    with little_memory(slice_rows):
        in_pieces = trace.read(folder).tables
    assert set(in_pieces) == set(at_once)
    spilled = {name: table for name, table in in_pieces.items() if isinstance(table, Path)}
    assert {"events", "measurements", *(["kernels"] if kernels else [])} <= set(spilled)
    assert set(folder.iterdir()) == {folder / "trace.json", *spilled.values()}
    for name, table in in_pieces.items():
        assert_frame_equal(pl.concat(batches_of(table)), at_once[name], check_row_order=False, check_exact=True)


def test_a_long_trace_spills_its_tables_in_order_to_files_of_its_own(tmp_path):
    trace = one_gemm()
    for index in range(1500):
        trace.call("aten::add", 200 + 20 * index, 1, shapes([index + 1]))
    whole = trace.read(tmp_path)
    with little_memory(1000):
        first, second = trace.read(tmp_path), trace.read(tmp_path)
    for name in ("events", "measurements"):
        assert first.tables[name] != second.tables[name]
        assert pl.concat(batches_of(first.tables[name])).equals(whole.tables[name])


def test_a_long_trace_is_stored_and_labelled_like_a_short_one(tmp_path):
    path = tangled_trace(0).write(tmp_path / "traces/rank0.json")
    at_once, in_pieces = calib.open(tmp_path / "a.duckdb"), calib.open(tmp_path / "b.duckdb")
    at_once.ingest(path, cluster="east", jobs=1)
    with little_memory():
        assert in_pieces.ingest(path, cluster="east", jobs=1)["status"].to_list() == ["added"]
    for query in (
        "from measurements",
        "from events",
        "from kernels",
        "from kernel_totals",
        "select * exclude (ingested_at) from sources",
        "select position from _store.measurements",
    ):
        assert_frame_equal(in_pieces.sql(query), at_once.sql(query), check_row_order=False)
    assert {path.name for path in tmp_path.iterdir()} == {"traces", "a.duckdb", "b.duckdb"}


def test_a_full_disk_is_named_when_rows_spill(tmp_path):
    path = tangled_trace(0).write(tmp_path / "rank0.json")

    def no_room(*_, **__):
        raise OSError("No space left on device (os error 28)")  # as Polars raises it, with no errno

    with little_memory(), pytest.MonkeyPatch.context() as patch:
        patch.setattr("calib.ingest.spool.TABLES_PER_SPILL", 0)
        patch.setattr(pl.DataFrame, "write_ipc_stream", no_room)
        [(status, message)] = calib.open(tmp_path / "a.duckdb").ingest(path, jobs=1).select("status", "message").rows()
    assert status == "refused"
    assert "a full disk" in message


def test_many_events_whose_times_were_lost_are_not_taken_for_deep_nesting(tmp_path):
    trace = Trace().call("aten::mm", 100, 5, GEMM)
    for correlation in range(100, 1200):
        trace.op("aten::mm", 0, 0, GEMM).launch(0, correlation).kernel(0, 0, correlation)
    assert calls(trace.read(tmp_path), "op", "time_us") == [("gemm", 5)]


def test_overhead_is_that_of_the_whole_trace_though_one_piece_has_overlapping_operators(tmp_path):
    trace = Trace().op("aten::linear", 100, 100).op("aten::add", 100, 80, GEMM).op("aten::mul", 120, 80, GEMM)
    for at in range(1000, 5000, 1000):
        trace.op("aten::view", at, 100)
    with little_memory(3):
        assert time_by_reason(trace.read(tmp_path))["overhead"] == 340


def test_collectives_launched_at_one_moment_have_the_same_ids_in_any_order(tmp_path):
    def ids(sizes):
        trace = rank_trace(0)
        for tid, elements in enumerate(sizes):
            trace.collective(100, 5, comms("allreduce", elements), tid=tid)
        return dict(calls(trace.read(tmp_path), "bytes", "collective_id"))

    assert len(ids([100, 200])) == 2
    assert ids([100, 200]) == ids([200, 100])


def test_slices_are_small_and_in_order_whatever_the_order_of_the_rows(tmp_path):
    keys = pl.int_range(1000, eager=True).shuffle(seed=0).to_frame("key")
    with little_memory(50), SpillStore(tmp_path) as spill:
        parts = [(edge, rows["key"]) for edge, (rows,) in slices("key", Spool(spill, keys.iter_slices(64)))]
    assert max(len(part) for _, part in parts) == 50
    assert all(part.max() < edge for edge, part in parts)
    assert [key for _, part in parts for key in part.sort()] == list(range(1000))


def test_a_piece_waits_only_for_the_thread_whose_call_is_still_open(tmp_path):
    short = [(1, start, start + 1) for start in range(0, 400, 4)]
    ranges = pl.DataFrame([(0, 0, 150), (0, 10, 20), (0, 150, 250), *short], ["thread", "start", "end"], orient="row")
    with little_memory(10), SpillStore(tmp_path) as spill:
        parts = [rows for (rows,) in pieces(Spool(spill, [ranges]))]
    assert [count for rows in parts if (count := len(rows.filter(thread=0)))] == [3]
    assert max(map(len, parts)) <= 13
    assert sum(map(len, parts)) == len(ranges)


def read_in_processes(text, folder):
    """A reading, and how many pieces other processes decoded for it."""
    pieces_decoded, add = [], columns.TimelineBuilder.add

    def counting(builder, batch):
        pieces_decoded.append(isinstance(batch, Packed))
        add(builder, batch)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("calib.ingest.trace.kineto.recognition.CHUNK_BYTES", 6000)
        patch.setattr("calib.ingest.trace.kineto.parser.LONG_BYTES", 1)
        patch.setattr("calib.ingest.trace.kineto.parallel.PIECE_BYTES", 1)
        patch.setattr("calib.ingest.trace.kineto.parser._spare_processes", lambda: 2)
        patch.setattr(columns.TimelineBuilder, "add", counting)
        return read_text(text, folder), sum(pieces_decoded)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda text: text,
        lambda text: text.replace("@", 'a 5" disk'),
        lambda text: text.replace('"#"', json.dumps([{"name": "like an event"}] * 1000)),
        lambda text: text.rstrip()[:-1] + ', "more": ' + json.dumps([{"ph": "X", "name": "no event"}] * 1000) + "}",
    ],
    ids=["valid", "needs repair", "a list within an event", "a list after the events"],
)
def test_a_trace_decoded_in_several_processes_gives_the_same_tables(tmp_path, spoil):
    trace = tangled_trace(0).annotation("@", 5000, 5).op("aten::view", 5001, 1, {"unread": "#"})
    for at in range(6000, 7000, 10):
        trace.call("aten::mm", at, 1, GEMM)
    text = spoil(trace.text(indent=1))
    alone, (together, pieces_decoded) = read_text(text, tmp_path), read_in_processes(text, tmp_path)
    assert pieces_decoded > 3
    assert together.warnings == alone.warnings
    for name, table in alone.tables.items():
        assert_frame_equal(together.tables[name], table, check_row_order=name.startswith("event"), check_exact=True)
    assert len(list(tmp_path.iterdir())) == 1


def test_a_fault_after_the_pieces_of_other_processes_is_placed_at_its_byte(tmp_path):
    text = tangled_trace(0).text(indent=1)[:-500]
    with pytest.raises(InputError, match=f"byte {len(text):,}: the trace is cut short"):
        read_in_processes(text, tmp_path)


def test_a_correlation_too_large_for_64_bits_is_null(tmp_path):
    events = Trace().kernel(100, 5, 2**63).kernel(200, 5, 2**63 - 1).read(tmp_path).tables["events"]
    assert events["correlation"].to_list() == [None, 2**63 - 1]
