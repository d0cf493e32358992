import pytest
from hypothesis import given
from hypothesis import strategies as st

from calib.ingest.text import decode_start, decode_text

TEXT = "time (µs);site\n10,5;Zürich – Süd\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r", "\r\r\n"])
def test_every_encoding_and_line_end_gives_the_same_text(encoding, line_end):
    assert decode_text(TEXT.replace("\n", line_end).encode(encoding)) == TEXT


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-be", "utf-32"])
def test_the_start_of_a_file_is_never_cut_inside_a_character(encoding):
    text = "time (µs);site;🙂;Zürich – Süd;a;b;c;d" * 3
    starts = [decode_start(text.encode(encoding), size) for size in range(24, 96, 4)]
    assert all(len(start) >= 5 and text.startswith(start) for start in starts)


def test_marks_of_joined_files_are_removed():
    assert decode_text("a\n".encode("utf-8-sig") + "b\n".encode("utf-8-sig")) == "a\nb\n"


@given(st.sampled_from([b"", b"\xff\xfe", b"\xfe\xff", b"\xff\xfe\0\0"]), st.binary(max_size=200))
def test_any_bytes_give_text_that_can_be_encoded_again(mark, data):
    assert b"\r" not in decode_text(mark + data).encode()
