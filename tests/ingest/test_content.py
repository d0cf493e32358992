import bz2
import gzip
import lzma
from functools import partial

import pyarrow as pa
import pytest
import xxhash

from calib.ingest.content import Content
from calib.warehouse.errors import InputError

DATA = b"0123456789" * 1000


def test_gzip_is_known_by_its_bytes_and_has_the_plain_files_identity(tmp_path):
    (tmp_path / "packed.txt").write_bytes(gzip.compress(DATA[:77]) + gzip.compress(DATA[77:]))
    (tmp_path / "plain.gz").write_bytes(DATA)
    identities = {Content(path).identity() for path in tmp_path.iterdir()}
    assert identities == {(xxhash.xxh3_128_hexdigest(DATA), len(DATA))}


@pytest.mark.parametrize(
    ("damage", "cause"), [(lambda data: data[:-9], "cut short"), (lambda data: data[:-8] + bytes(8), "damaged")]
)
def test_a_broken_gzip_says_how(tmp_path, damage, cause):
    (tmp_path / "a.gz").write_bytes(damage(gzip.compress(DATA)))
    with pytest.raises(InputError, match=cause):
        Content(tmp_path / "a.gz").identity()


def test_reading_stops_at_the_limit(tmp_path):
    (tmp_path / "a.gz").write_bytes(gzip.compress(DATA))
    chunks = Content(tmp_path / "a.gz").chunks(size=100, limit_bytes=150)
    assert next(chunks) == DATA[:100]
    with pytest.raises(InputError, match="limit"):
        next(chunks)


@pytest.mark.parametrize("compress", [bz2.compress, lzma.compress, partial(pa.compress, codec="zstd", asbytes=True)])
def test_other_compressions_are_read_like_gzip(tmp_path, compress):
    (tmp_path / "a").write_bytes(compress(DATA[:77]) + compress(DATA[77:]))
    assert Content(tmp_path / "a").whole == DATA
    (tmp_path / "a").write_bytes(compress(DATA)[:-5])
    with pytest.raises(InputError, match=r"cut short|damaged"):
        Content(tmp_path / "a").identity()
