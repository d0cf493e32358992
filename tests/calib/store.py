from calib import Warehouse
from calib.commands.drift import updating_history


class Store(Warehouse):
    def statuses(self, *paths, **options):
        return self.ingest(*paths, jobs=1, **options)["status"].to_list()

    def rows(self, query):
        return self.sql(query).rows()

    def by_day(self):
        """The measurements that count, by their day of the month."""
        return dict(self.rows("select day(measured_at), count(*) from measurements where excluded is null group by 1"))

    def count(self):
        return sum(self.by_day().values())


def updated_history(warehouse):
    """The history with its verdicts and prospective errors stored, as `recalibrate` leaves it."""
    with updating_history(warehouse._context, jobs=1) as history:
        return history
