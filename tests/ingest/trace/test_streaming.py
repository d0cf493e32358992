import codecs
import gzip
import json
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from calib.ingest.content import Content
from calib.ingest.trace import reader
from calib.ingest.trace.kineto import stream
from calib.ingest.trace.kineto.stream import TraceStream
from calib.warehouse.errors import InputError, UnknownFormatError
from tests.ingest.trace.building import calls, comms, one_gemm, rank_trace, read_text, shapes

GEMM = [(8, 32, 16, 12.5)]


def gemms(reading):
    return calls(reading, "m", "n", "k", "time_us")


def parse(data, size=1 << 20):
    parser = TraceStream(data[start : start + size] for start in range(0, len(data), size))
    events = [(event.name, bytes(event.ts), event.dur) for batch in parser.batches() for event in batch]
    return events, parser.envelope, parser.repairs


def with_name(raw):
    """A trace in which an annotation's name is written as it stands, as Kineto does."""
    return one_gemm().annotation("@", 60, 80).call("aten::mm", 300, 1).text(indent=1).encode().replace(b"@", raw)


def test_times_are_exact_to_the_nanosecond_where_a_float_is_not(tmp_path):
    stamps = ["1712195495519689.123", "1712195495519690", "1.5e3", '"12.5"', "7.0004", "7.0006"]
    events = ",".join(f'{{"ph": "X", "cat": "kernel", "name": "k", "ts": {ts}, "dur": 2.9996}}' for ts in stamps)
    reading = read_text(f'{{"traceEvents": [{events}], "baseTimeNanoseconds": 5}}', tmp_path)
    starts = [1712195495519689123, 1712195495519690000, 1_500_000, 12_500, 7000, 7001]
    assert reading.tables["events"].select("start_ns", "duration_ns").rows() == [(start, 3000) for start in starts]
    assert reading.tables["event_labels"]["base_ns"].to_list() == [5]


@pytest.mark.parametrize(
    "save",
    [
        lambda text: gzip.compress(text.encode()),
        lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-16"),
        lambda text: json.dumps(json.loads(text, parse_int=float)),
        lambda text: json.dumps(json.loads(text, parse_int=str, parse_float=str)),
    ],
)
def test_a_trace_saved_again_reads_the_same(tmp_path, save):
    assert gemms(read_text(save(one_gemm().text(indent=2)), tmp_path)) == GEMM


@pytest.mark.parametrize(
    ("raw", "name", "fault"),
    [
        (b'{"a": "b", "name": "c"}(7): build', '{"a": "b", "name": "c"}(7): build', "bare quotes"),
        (b'say("x", "y": "z")', 'say("x", "y": "z")', "bare quotes"),
        (b'a 5" disk', 'a 5" disk', "bare quotes"),
        (b'"quoted"', '"quoted"', "bare quotes"),
        (rb"C:\new\Users\x.py", r"C:\new\Users\x.py", "backslashes"),
        (b"C:\\Users\\", "C:\\Users\\", "backslashes"),
        (b"two\nlines\x01", "two\nlines\x01", "control characters"),
        (b"caf\xe9", "caf\ufffd", "UTF-8"),
    ],
)
def test_a_string_that_the_profiler_did_not_escape_is_repaired(tmp_path, raw, name, fault):
    reading = read_text(with_name(raw), tmp_path)
    assert calls(reading, "annotation", "time_us") == [(name, 12.5)]
    assert fault in reading.warnings[0]


@pytest.mark.parametrize(
    ("raw", "fault"),
    [
        ('"Process Group Description": , "x": 1', "a key with no value"),
        ('"bandwidth": inf, "other": -nan', "an unquoted word"),
        ('"x": 1,, "y": [1,]', "a stray comma"),
        ('"Collective name": [1]', "a value of the wrong type"),
        ('"Comms Id": 18446744073709551615', None),
    ],
)
def test_a_bad_argument_does_not_spoil_its_event(tmp_path, raw, fault):
    reading = read_text(one_gemm().text().replace('"Input type"', raw + ', "Input type"'), tmp_path)
    assert gemms(reading) == GEMM
    assert fault in reading.warnings[0] if fault else not reading.warnings


def test_bare_quotes_in_the_log_do_not_hide_the_keys_after_it(tmp_path):
    tail = ', "INFO": ["set "a", "b" to "on"", "next"], "distributedInfo": {"rank": 3}}'
    reading = read_text(one_gemm().text()[:-1] + tail, tmp_path)
    assert (reading.rank, gemms(reading)) == (3, GEMM)


def test_an_event_with_no_usable_time_is_kept_with_a_warning(tmp_path):
    reading = one_gemm().op("a", None, 1).op("b", 1e30, 1).op("c", 5, -4).read(tmp_path)
    assert (len(reading.tables["events"]), gemms(reading)) == (7, GEMM)
    assert "(3)" in reading.warnings[0]


@pytest.mark.parametrize(
    "spoil",
    [
        lambda text: text + text,
        lambda text: text + text[-90:],
        lambda text: text[: text.index("aten::mm") + 4] + text[text.rindex('"ts"') - 3 :],
        lambda text: text[: text.index('"dur"')] + text,
        lambda text: text[:200] + "\0" * 64 + text[264:],
    ],
)
def test_a_file_that_several_ranks_wrote_is_refused(tmp_path, spoil):
    with pytest.raises(InputError, match=r"byte \d+.*several ranks write to one path"):
        read_text(spoil(one_gemm().text()), tmp_path)


def test_a_trace_cut_anywhere_is_refused_as_cut_short():
    data = one_gemm().text(indent=1).encode()
    for length in range(1, len(data)):
        with pytest.raises(InputError, match="cut short"):
            parse(data[:length])


def test_limits_are_named_when_they_are_passed(monkeypatch):
    with pytest.raises(InputError, match="deeper than the limit of 200"):
        parse(one_gemm().text().replace("[8, 16]", "[" * 100_000 + "]" * 100_000).encode())
    monkeypatch.setattr(stream, "MAX_VALUE_BYTES", 1 << 20)
    assert len(parse(with_name(b"x" * 1_000_000), 1 << 14)[0]) == 8
    with pytest.raises(InputError, match="larger than the limit of 1 MiB"):
        parse(with_name(b"x" * 1_100_000), 1 << 14)


@pytest.mark.parametrize(
    ("text", "what"),
    [
        ('{"schema": "1.0.1", "pid": 1, "nodes": []}', "execution trace"),
        ("[[1712, 2, 512, 0], [1713, 4, -512, 0]]", "memory timeline"),
        ('[{"name": "aten::mm", "ph": "X", "ts": 0, "dur": 7}]', "legacy autograd"),
        ('{"rocprofiler-sdk-tool": []}', "rocprofiler"),
        ('{"schemaVersion": 2, "layers": []}', "no traceEvents"),
        ('{"traceEvents": [{"ph": "X", "cat": "v8", "name": "gc", "ts": 1, "dur": 1}]}', "Chrome trace"),
    ],
)
def test_lookalikes_are_named(tmp_path, text, what):
    with pytest.raises(UnknownFormatError, match=what):
        read_text(text, tmp_path)


def test_other_json_is_not_recognised_and_an_empty_trace_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"hidden_size": 4096}')
    assert not reader.recognises(Content(tmp_path / "config.json"))
    with pytest.raises(InputError, match="no complete events") as refusal:
        read_text('{"schemaVersion": 1, "traceEvents": []}', tmp_path)
    assert not isinstance(refusal.value, UnknownFormatError)


TRICKY = st.lists(st.sampled_from(['}, {"ph": "X"', '"', "\\", "]}", '"ts":', "é", "a", "\n"]), max_size=5).map("".join)


@given(
    names=st.lists(TRICKY, max_size=60),
    indent=st.sampled_from([None, 0, 2]),
    sort_keys=st.booleans(),
    size=st.integers(1, 9000),
)
def test_layout_and_chunk_size_never_change_valid_json(names, indent, sort_keys, size):
    nested = {"Call stack": [{"name": "a"}, {"name": "b"}]}
    events = [{"ph": "X", "name": name, "ts": ts, "dur": 2, "args": nested} for ts, name in enumerate(names)]
    envelope = {"INFO": names, "zones": [{"id": 0}, {"id": 1}], "rank": 12}
    text = json.dumps({"traceEvents": events, **envelope}, indent=indent, sort_keys=sort_keys, ensure_ascii=False)
    expected = [(name, b"%d" % ts, 2) for ts, name in enumerate(names)]
    assert parse(text.encode(), size) == (expected, envelope, {})


def busy_trace():
    trace = rank_trace(0).step(1, 1, 900).annotation("forward", 5, 400)
    for index in range(8):
        trace.call("aten::mm", 10 + 40 * index, 5, shapes([8, 16], [16, 32]))
        trace.collective(30 + 40 * index, 9, comms("allreduce", 100))
    return trace.text(indent=1).encode()


BUSY = busy_trace()
DAMAGE = st.lists(
    st.tuples(
        st.integers(1, len(BUSY)),
        st.integers(0, 3),
        st.sampled_from([b"", b'"', b"\\", b"\xff", b"\n", b",", b"}", b"]", b"{", b"-", b"9" * 25, b"e99", b"0"]),
    ),
    min_size=1,
    max_size=2,
)


def damaged(edits):
    data = BUSY
    for start, length, replacement in edits:
        data = data[:start] + replacement + data[start + length :]
    return data


@settings(max_examples=150)
@given(edits=DAMAGE, size=st.integers(16, 9000))
def test_chunk_size_never_changes_a_repair_or_a_refusal(edits, size):
    def outcome(size):
        try:
            return parse(damaged(edits), size)
        except InputError as error:
            return str(error)

    assert outcome(size) == outcome(1 << 20)


@given(edits=DAMAGE)
def test_a_damaged_trace_is_refused_or_loses_only_the_damaged_events(tmp_path_factory, edits):
    with suppress(InputError):
        reading = read_text(damaged(edits), tmp_path_factory.getbasetemp())
        assert len(reading.tables["events"]) >= 50 - 2 * len(edits)


def test_text_that_lost_its_quotes_is_left_out(tmp_path):
    text = one_gemm().annotation("step", 60, 80, {"note": "@", "more": 1}).text().replace('"@"', "my second try")
    reading = read_text(text, tmp_path)
    assert gemms(reading) == GEMM
    assert "unquoted word" in reading.warnings[0]


def test_a_base_time_written_as_text_is_added(tmp_path):
    trace = one_gemm()
    trace.envelope["baseTimeNanoseconds"] = "1767225600000000001"
    assert set(trace.read(tmp_path).tables["event_labels"]["base_ns"]) == {1767225600000000001}


@pytest.mark.parametrize("size", [16, 1 << 20])
@pytest.mark.parametrize("sort_keys", [False, True])
@pytest.mark.parametrize("other", [{"ph": "f"}, {"ph": "M", "pid": [1]}, {"ph": "new"}, {"ph": 7}, {"ph": 10**400}, {}])
def test_only_complete_events_are_read_wherever_their_phase_stands(size, sort_keys, other):
    complete = [{"ph": "X", "name": f"k{index}", "ts": index, "dur": 2} for index in range(3)]
    entries = [entry for event in complete for entry in (other | {"name": "other", "ts": 9}, event)]
    events, _, repairs = parse(json.dumps({"traceEvents": entries}, sort_keys=sort_keys).encode(), size)
    assert (events, repairs) == ([("k0", b"0", 2), ("k1", b"1", 2), ("k2", b"2", 2)], {})
