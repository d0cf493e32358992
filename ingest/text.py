"""Bytes to text, however the file was saved."""

import json


def decode_text(data: bytes) -> str:
    """The text of a file, with `\\n` line ends and no byte-order marks. It never fails: any bytes are Latin-1."""
    from bs4 import UnicodeDammit

    encodings = [json.detect_encoding(data), "cp1252", "latin-1"]
    text = (data and UnicodeDammit(data, user_encodings=encodings).unicode_markup) or ""
    # Windows doubles the carriage return when a program writes its own to a text stream.
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    return text.replace("\ufeff", "")  # files joined with `cat` have marks in the middle


def decode_start(data: bytes, size: int) -> str:
    """The text of at most `size` bytes. It is cut after ASCII, since half a character passes for another encoding."""
    ends = (end for end in range(size, 0, -4) if data[end - 2 : end].isascii())
    return decode_text(data[: next(ends, size)])
