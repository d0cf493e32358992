import json
from types import SimpleNamespace

from tests.measure.ranks import run_two_ranks

MIB = 1 << 20


def test_two_gloo_ranks_time_five_collectives_that_ingest_reads(torch, cli):
    command = ["-m", "calib", "measure", "--out", "out", "--cpu", "--max-mib", "1.5", "--format", "json"]
    leader = run_two_ranks(torch, command, nodes=2)
    assert [(row["kind"], row["status"]) for row in json.loads(leader)] == [("collective", "measured")] * 5

    assert cli("ingest", "out", "--jobs", 1).status == 0
    query = "select op, bytes, ranks, nodes, timing from measurements where excluded is null and hosts is not null"
    assert {tuple(row.values()) for row in cli("sql", query, "--format", "json").rows} == {
        (op, size, 2, 2, "benchmark")
        for op in ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "send_recv")
        for size in (MIB, 3 * MIB // 2)
    }


def test_collectives_are_found_under_the_names_that_older_releases_give_them(torch, monkeypatch):
    from calib.measure.collectives import CALLS

    older = SimpleNamespace(
        all_gather_into_tensor=lambda into, source, group: (into, source),
        reduce_scatter_tensor=lambda into, source, group: (into, source),
    )
    monkeypatch.setattr("calib.measure.collectives.distributed", older)
    assert CALLS["all_gather"]("whole", "share", None) == ("whole", "share")
    assert CALLS["reduce_scatter"]("whole", "share", None) == ("share", "whole")
