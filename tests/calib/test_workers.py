import os

import pytest

from calib.warehouse.errors import CalibError
from calib.workers import TASKS_PER_WORKER, background_tasks, run_tasks
from tests.calib.tasks import square_or_die


def test_a_dead_worker_costs_a_retry_and_a_fatal_item_is_singled_out(tmp_path):
    items = [1, tmp_path / "once", 2, "fatal", *range(3, 12)]
    results = run_tasks(square_or_die, items, total=len(items), jobs=2, scheduler=None, if_fatal=str.upper)
    assert list(results) == [1, 0, 4, "FATAL", *(number**2 for number in range(3, 12))]


def test_a_fatal_item_with_no_stand_in_is_an_error():
    with pytest.raises(CalibError, match="died twice"):
        list(run_tasks(square_or_die, [1, "fatal"], total=2, jobs=2, scheduler=None))


def test_items_are_drawn_only_as_results_are_taken():
    items = iter(range(1000))
    results = run_tasks(abs, items, total=1000, jobs=2, scheduler=None)
    assert next(results) == 0
    results.close()
    assert next(items) == 2 * TASKS_PER_WORKER


def test_background_tasks_give_way_to_the_caller_and_survive_a_dead_worker(tmp_path):
    with background_tasks(os.nice, [0, 0], jobs=2, scheduler=None) as nicenesses:
        assert all(niceness > os.nice(0) or niceness == 19 for niceness in list(nicenesses))
    with background_tasks(square_or_die, [2, tmp_path / "once", 3], jobs=2, scheduler=None) as squares:
        assert list(squares) == [4, 0, 9]
