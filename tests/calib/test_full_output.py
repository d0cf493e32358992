import subprocess
import sys
from pathlib import Path

import pytest

from tests.calib.files import gemm_table, write

FULL = Path("/dev/full")


@pytest.mark.skipif(not FULL.exists(), reason="needs /dev/full")
@pytest.mark.parametrize("format", ["table", "json"])
def test_a_full_standard_output_is_one_clear_error(store, data, format):
    store.statuses(write(data / "a.csv", gemm_table()))
    command = [sys.executable, "-m", "calib", "sources", "--db", store.path, "--format", format]
    with FULL.open("w") as full:
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True, check=False)
    [message] = done.stderr.splitlines()
    assert (done.returncode, "No space left" in message) == (1, True)
