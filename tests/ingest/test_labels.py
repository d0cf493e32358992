from datetime import datetime
from pathlib import PurePath

import pytest

from calib.ingest.labels import date_in_path


@pytest.mark.parametrize(
    ("path", "date"),
    [
        ("/data/2026-01-05/ar.log", datetime(2026, 1, 5)),
        ("/data/2026/01/05/ar.log", datetime(2026, 1, 5)),
        ("/data/ar_2025_06_09_10_47_52_log", datetime(2025, 6, 9)),
        ("/data/run-20260105T1200.json", datetime(2026, 1, 5)),
        ("/data/job-2026-01-05/ar.log", datetime(2026, 1, 5)),
        ("/data/2026-W02/ar.log", datetime(2026, 1, 5)),
        ("/2024-03-01-project/2026-01-05/ar.log", datetime(2026, 1, 5)),
        ("/2026-01-05/torch-2.10.0.dev20250815/ar.log", datetime(2026, 1, 5)),
        ("/2026-01-05/nccl-2.27.3-20250815/ar.log", datetime(2026, 1, 5)),
        ("/data/nccl-2.27.3-20260105.log", datetime(2026, 1, 5)),
        ("/data/nightly/2026.01.05/ar.log", datetime(2026, 1, 5)),
        ("/data/torch-2.6.0a0+git20250815/ar.log", None),
        ("/data/vllm-0.1.dev3+g1a2b3c.d20250815/ar.log", None),
        ("/data/rocm-7.9.0rc20250815/ar.log", None),
        ("/data/2.10.0-nightly-2025-08-15/ar.log", None),
        ("/data/slurm-20240115.out", None),
        ("/data/2026-02-31/ar.log", None),
        ("/data/host.1720260105123.pt.trace.json", None),
    ],
)
def test_the_date_nearest_the_name_is_taken_and_numbers_are_not_dates(path, date):
    assert date_in_path(PurePath(path)) == date
