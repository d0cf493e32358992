import pytest

from calib.ingest.reading import ReadOptions
from calib.ingest.tables import read_runs, read_scores, read_shapes
from calib.warehouse.errors import InputError


def test_shapes_keep_their_order_their_own_columns_and_unknown_operations(save):
    shapes = read_shapes(
        save("layer;OP;dtype;M;N;K\nup;matmul;half;1;2;3\nfft;FFT;half;;;\n"), ReadOptions(device="H100")
    )
    assert shapes.columns[:6] == ["layer", "op", "dtype", "m", "n", "k"]
    assert shapes.select("layer", "op", "dtype", "batch", "device").rows() == [
        ("up", "gemm", "fp16", 1, "H100"),
        ("fft", "FFT", "fp16", None, "H100"),
    ]


def test_runs_need_no_results(save):
    runs = read_runs(save("# GPUs,hidden size,plan\n8,1024,a\n"), ReadOptions(constants={"gpu": "a100_80gb"}))
    assert runs.select("n_gpus", "d_model", "plan", "gpu", "step_time_s").row(0) == (8, 1024, "a", "a100_80gb", None)


@pytest.mark.parametrize(
    ("table", "wanted"),
    [
        ("time_us,predicted_us\n2,3\n", {"time_us": 2, "predicted_us": 3}),
        ("op;latency (ms);Predicted (ms)\nmatmul;2,5;3\n", {"op": "gemm", "time_us": 2500, "predicted_us": 3000}),
        ("who,step_time_s,predicted_step_time_s\na,2,3\n", {"who": "a", "step_time_s": 2, "predicted_step_time_s": 3}),
    ],
)
def test_scores_are_read_in_either_form(table, wanted, save):
    assert read_scores(save(table), ReadOptions()).to_dicts() == [wanted]


def test_scores_say_which_column_is_missing(save):
    with pytest.raises(InputError, match=r"table\.csv: .*--map THEIRS=predicted_us.*'ours'"):
        read_scores(save("time_us,ours\n2,3\n"), ReadOptions())


@pytest.mark.parametrize("reader", [read_shapes, read_runs, read_scores])
def test_a_file_that_cannot_be_read_is_named(reader, tmp_path, save):
    for path in (tmp_path / "absent.csv", tmp_path, save("", "empty.csv"), save('{"a": 1}', "a.json")):
        with pytest.raises(InputError, match=path.name):
            reader(path, ReadOptions())


def test_a_table_with_no_run_column_is_not_a_table_of_runs(save):
    with pytest.raises(InputError, match="--map"):
        read_runs(save("a,b\n1,2\n"), ReadOptions())


def test_warnings_are_logged_with_the_files_name(save, caplog):
    read_shapes(save("op,m,n,k\ngemm,1,1,1\nTotal,1,1,1\n"), ReadOptions())
    assert "table.csv: line 3: the 'Total' row is left out" in caplog.text
