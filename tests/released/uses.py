"""What a saved warehouse answers. Its release's answers lie beside it, in uses.json."""

from tests.released.inputs import SEARCH


def some_runs(warehouse):
    return warehouse.sql("select * from runs order by step_time_s, n_gpus").gather_every(12)


def forecasts(models, runs):
    return [list(row) for row in models.forecast(table=runs).select("low_s", "predicted_step_time_s", "high_s").rows()]


def best_throughput(models, scratch):
    (scratch / "search.toml").write_text(SEARCH)
    return models.search(scratch / "search.toml")["tokens_per_s"].max()


def replays(warehouse):
    return warehouse.replay("a100").sort("source_id")["predicted_us"].to_list()


def accepted(warehouse):
    return [list(row) for row in warehouse.drift().filter("accepted").select("change_id", "verdict", "note").rows()]


def uses(warehouse, scratch):
    return {
        "forecasts": forecasts(warehouse, some_runs(warehouse)),
        "best_throughput": best_throughput(warehouse, scratch),
        "replays": replays(warehouse),
        "accepted": accepted(warehouse),
    }
