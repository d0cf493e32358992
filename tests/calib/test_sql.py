import pytest

from tests.calib.files import gemm_table, write


@pytest.fixture
def sql(cli, tmp_path):
    cli("ingest", write(tmp_path / "a.csv", gemm_table()), "--jobs", 1, "--cluster", "=cmd\x1b[31m[red]")
    return lambda query, *options: cli("sql", query, *options)


def test_json_is_flat_with_numbers_as_numbers_and_null_for_nan(sql):
    query = """select sum(m) as total, 1.50::decimal(4, 2) as price, 'nan'::double as odd, date '2026-01-05' as day
               from measurements"""
    assert sql(query, "--format", "json").rows == [{"total": 64 * 210, "price": 1.5, "odd": None, "day": "2026-01-05"}]


@pytest.mark.parametrize("format", ["table", "json", "csv"])
def test_every_kind_of_value_prints(sql, format):
    query = (
        "select [1, 2] as a, {'b': 1} as a, interval 1 day, 'x'::blob, uuid(), now(), map {1: 2}, null, time '12:00'"
    )
    done = sql(query, "--format", format)
    assert done.status == 0, done.err
    assert "12:00" in done.out


def test_a_users_text_stays_text_in_the_terminal_and_in_csv(sql):
    assert "=cmd\\x1b[31m[red]" in sql("select cluster from sources").out
    assert sql("select cluster from sources", "--format", "csv").out.splitlines()[1].startswith("'=cmd")


WRITES = [
    "",
    "delete from _store.sources",
    "select 1; copy sources to 'out.csv'",
    "attach 'out.csv'",
    "explain analyze copy (select 1) to 'out.csv'",
    "EXPLAIN (ANALYZE) /* select */ copy sources to 'out.csv'",
    "from `enable_logging`(storage = 'file', storage_path = 'out.csv')",
    "explain analyze create temp table t as select 1",
    "with x as (copy (select 'é') to 'out.csv') select 1",
    "with x as materialized (/**/COPY sources -- \n TO 'out.csv') pivot sources on kind",
    "copy (pivot sources on kind) to 'out.csv'",
    "from enable_logging(storage = 'file', storage_path = 'out.csv')",
    "from system.main.\"Enable_Profiling\" /**/ (save_location = 'out.csv')",
    "from query('from enable_logging(storage = ''file'', storage_path = ''out.csv'')')",
]


def test_nothing_can_be_written(sql, tmp_path):
    for query in WRITES:
        done = sql(query)
        assert (done.status, "only reads" in done.err) == (1, True), query
        assert not (tmp_path / "out.csv").exists(), query


def test_files_can_be_read_and_queries_explained(sql):
    assert sql("select count(*) as copy from read_csv('a.csv')", "--format", "json").rows == [{"copy": 20}]
    for query in ("from 'a.csv'", "explain analyze from sources", "(select 'copy to');", "summarize sources"):
        assert sql(query).status == 0, query


def test_dates_that_python_lacks_come_as_text(sql):
    query = """select 'infinity'::date as a, ['-infinity'::timestamp] as b, {'c': date '20000-01-01'} as c,
               map {1: 'infinity'::timestamptz} as d, date '2026-01-05' as e"""
    [row] = sql(query, "--format", "json").rows
    assert (row["a"], row["b"], row["d"], row["e"]) == ("infinity", "[-infinity]", "{1=infinity}", "2026-01-05")
    assert "20000-01-01" in row["c"]


@pytest.mark.parametrize("query", ["selec 1", "select nothing from sources", "select 'a'::int", "from 'missing.csv'"])
def test_a_wrong_query_is_refused_without_a_traceback(sql, query):
    done = sql(query)
    assert (done.status, "The query failed" in done.err) == (1, True)


def test_the_views_can_be_listed_and_pivoted(sql):
    assert {"sources", "events", "measurements", "runs"} <= {
        row["name"] for row in sql("show tables", "--format", "json").rows
    }
    assert sql("pivot (select op, dtype from measurements) on dtype", "--format", "json").rows == [
        {"op": "gemm", "bf16": 20}
    ]


def test_too_many_columns_for_a_table_are_printed_as_records(sql):
    lines = [line.split() for line in sql("from measurements order by m limit 2").out.splitlines()]
    assert [line[1] for line in lines if line[:1] == ["m"]] == ["64", "128"]
