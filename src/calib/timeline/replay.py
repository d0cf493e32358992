"""Retimes the traced steps of a job's ranks, together, on one execution graph."""

from collections import Counter, defaultdict
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import polars as pl

from calib.timeline.dependencies import THREAD, Plan, plan
from calib.timeline.graph import US_PER_S, Graph
from calib.timeline.host_calls import host_calls
from calib.warehouse.columns import REAL, WHOLE

S_PER_NS = 1e-9
# The device's time between kernels is `launch`, unless it is too long for that. Then it is `unexplained`: the trace
# doesn't show what the device waited for.
PARTS = ("compute", "communication", "waiting", "copy", "launch", "host", "unexplained")
LONGEST_LAUNCH_S = 200e-6

_duration_ns = pl.col("end_ns") - pl.col("start_ns")


@dataclass(frozen=True)
class Rank:
    """One trace, ready to replay."""

    lane: str
    base_ns: int
    plan: Plan
    work: pl.DataFrame

    @classmethod
    def of(cls, lane: str, events: pl.DataFrame, work: pl.DataFrame, span: tuple[int, int | None, int | None]) -> Self:
        """From a trace's host events, its work, and its base time with the first and last time stamps of its host."""
        base_ns, first_ns, last_ns = span
        began_ns = min((ns for ns in (first_ns, *work["start_ns"].head(1)) if ns is not None), default=0)
        part = pl.when("communication").then(pl.lit("communication")).when(kind="kernel").then(pl.lit("compute"))
        work = work.with_columns(part=part.otherwise(pl.lit("copy")))
        calls = host_calls(events, work, (began_ns, began_ns if last_ns is None else last_ns))
        return cls(lane, base_ns, plan(calls, work, began_ns), work)


def split_waiting(ranks: Sequence[Rank]) -> list[pl.DataFrame]:
    """Each rank's work, with its time parted into `work_ns` and `waiting_ns`, and the `meeting` of a collective.

    A collective's transfer is its shortest time on any rank. Where ranks are missing, it is the shortest time of any
    collective of that kind and size on its stream.
    """
    columns = ("call_id", "collective_id", "op", "bytes", "ranks")
    collectives = pl.concat(
        rank.work.select(
            *columns, "part", pl.col("^stream$"), rank=number, row=pl.int_range(pl.len()), ns=_duration_ns
        ).filter(pl.col("call_id").is_not_null(), part="communication")
        for number, rank in enumerate(ranks)
    )
    # If a collective has several kernels, the longest is the one that waits.
    calls = collectives.sort("ns").with_columns(call_ns=pl.sum("ns").over("rank", "call_id"))
    calls = calls.unique(("rank", "call_id"), keep="last")
    seen, call_ns = pl.len().over("collective_id"), pl.col("call_ns")
    met = pl.col("collective_id").is_not_null() & (seen <= pl.col("ranks"))
    alike = ["op", "bytes", "ranks", *({"stream"} & set(calls.columns))]
    calls = calls.with_columns(
        meeting=pl.when(met & (seen > 1)).then("collective_id"),
        met_ns=pl.when(met).then(call_ns.min().over("collective_id")).otherwise(call_ns),
        complete=met & (seen == pl.col("ranks")),
    )
    transfer_ns = pl.when(pl.col("complete") | pl.col("bytes").is_null()).then("met_ns")
    waits = calls.with_columns(
        waiting_ns=pl.min_horizontal(call_ns - transfer_ns.otherwise(pl.min("met_ns").over(alike)), "ns")
    )

    def of_rank(number: int, work: pl.DataFrame) -> pl.DataFrame:
        own = waits.filter(rank=number).select("row", "meeting", "waiting_ns")
        rows = work.with_columns(row=pl.int_range(pl.len())).join(own, on="row", how="left", maintain_order="left")
        return rows.with_columns(pl.col("waiting_ns").fill_null(0)).with_columns(
            work_ns=(_duration_ns - pl.col("waiting_ns")).cast(REAL)
        )

    return [of_rank(number, rank.work) for number, rank in enumerate(ranks)]


class _Arrival(NamedTuple):
    """A rank at a collective."""

    meeting: str
    late_s: float  # against the trace, so that the hosts' clocks needn't agree
    waited_s: float  # in the trace


class _Span(NamedTuple):
    step: int | None
    traced_ns: int
    start_s: float
    last: int  # the node that ends it


class Replay:
    """A job's ranks on one graph, with the times of their work given in `work_ns`."""

    def __init__(self, ranks: Sequence[Rank], work: Sequence[pl.DataFrame]) -> None:
        self.graph, self._ranks, self._work = Graph(), ranks, work
        self._origin_ns = min(rank.base_ns + rank.plan.tasks[0].start_ns for rank in ranks)
        self._nodes: list[list[int]] = [[] for _ in ranks]  # of each rank's tasks
        self._run_together()

    def _run_together(self) -> None:
        """Run each rank until it meets others in a collective, which ends a transfer's time after the last arrives."""
        expected = Counter(meeting for work in self._work for meeting in work["meeting"].drop_nulls())
        ready: list[tuple[Generator[_Arrival, Any], float | None]]
        ready = [(self._run(number), None) for number in range(len(self._ranks))]
        meetings: dict[str, list[tuple[Generator[_Arrival, Any], _Arrival]]] = defaultdict(list)
        while ready or meetings:
            if ready:
                rank, waiting_s = ready.pop()
                try:
                    arrival = rank.send(waiting_s)
                except StopIteration:
                    continue
                meeting = arrival.meeting
                meetings[meeting].append((rank, arrival))
                if len(meetings[meeting]) < expected[meeting]:
                    continue
            else:  # ranks launched two groups' collectives in different orders, so those present go on
                meeting = next(iter(meetings))
            present = meetings.pop(meeting)
            expected[meeting] -= len(present)
            for_others_s = min(arrival.waited_s for _, arrival in present)  # they are taken to change as these do
            later_s = for_others_s + max(arrival.late_s - arrival.waited_s for _, arrival in present)
            ready += [(rank, arrival.waited_s + later_s - arrival.late_s) for rank, arrival in present]

    def _run(self, number: int) -> Generator[_Arrival, Any]:
        """Put one rank's tasks on the graph. At a collective, yield its arrival and be sent how long it waits."""
        rank, nodes, graph = self._ranks[number], self._nodes[number], self.graph
        work = self._work[number].select("work_ns", "waiting_ns", "meeting").rows()
        offset_ns = rank.base_ns - self._origin_ns
        for name, part, stream, start_ns, end_ns, after, row in rank.plan.tasks:
            start_s, cause = graph.earliest([(nodes[task], ns * S_PER_NS) for task, ns in after.items()])
            if cause is None:
                start_s = (offset_ns + start_ns) * S_PER_NS
            work_ns, waiting_ns, meeting = (end_ns - start_ns, 0, None) if row is None else work[row]
            waiting_s = waiting_ns * S_PER_NS
            if meeting:
                waiting_s = yield _Arrival(meeting, start_s - (offset_ns + start_ns) * S_PER_NS, waiting_s)
            if waiting_s >= S_PER_NS / 2:
                cause = graph.place(f"waiting in {name}", "waiting", rank.lane, stream, waiting_s, start_s, cause)
                start_s += waiting_s
            nodes.append(graph.place(name, part, rank.lane, stream, work_ns * S_PER_NS, start_s, cause))

    def _spans(self, number: int) -> list[_Span]:
        """A step runs from the end of the one before, or its own start, until its marker and its work have ended."""
        plan, nodes, placed = self._ranks[number].plan, self._nodes[number], self.graph.nodes
        steps, tasks_of = self._work[number]["step"].to_list(), {step: [end] for step, end in plan.step_ends.items()}
        for index, task in enumerate(plan.tasks):
            if task.work is not None and steps[task.work] in tasks_of:
                tasks_of[steps[task.work]].append(index)
        spans: list[_Span] = []
        ended_ns = 0
        for step, first in plan.step_starts.items():
            start_ns, start_s = plan.tasks[first].start_ns, placed[nodes[first]].start_s
            ends, end_ns = [nodes[task] for task in tasks_of[step]], max(plan.tasks[t].end_ns for t in tasks_of[step])
            if spans:
                before = spans[-1]
                follows = before.step == (step or 0) - 1  # else the profiler paused in between
                start_ns = ended_ns if follows else max(start_ns, ended_ns)
                start_s = placed[before.last].end_s if follows else max(start_s, placed[before.last].end_s)
                ends.append(before.last)
            ended_ns = max(end_ns, start_ns)
            spans.append(_Span(step, ended_ns - start_ns, start_s, max(ends, key=lambda node: placed[node].end_s)))
        return spans

    def _critical_s(self, span: _Span) -> dict[str, float]:
        """A step's critical path by part. A delay counts as the host's or the device's, by who was kept waiting."""
        nodes, parts = self.graph.nodes, dict.fromkeys(PARTS, 0.0)
        path = self.graph.critical_path(span.last, span.start_s)
        until_s = nodes[span.last].end_s
        for index, earlier in zip(path[::-1], [*path[-2::-1], None], strict=True):
            node = nodes[index]
            ready_s = span.start_s if earlier is None else nodes[earlier].end_s
            on_device = "launch" if node.start_s - ready_s <= LONGEST_LAUNCH_S else "unexplained"
            delay = "host" if node.stream.startswith(THREAD) else on_device
            for part, since_s in ((node.part, node.start_s), (delay, ready_s)):
                since_s = min(max(since_s, span.start_s), until_s)
                parts[part] += until_s - since_s
                until_s = since_s
        return parts

    def steps(self, number: int) -> pl.DataFrame:
        """One rank's steps, with their traced and predicted times, and the shares of their critical paths."""
        plan, rows = self._ranks[number].plan, []
        for span in self._spans(number):
            length_s = self.graph.nodes[span.last].end_s - span.start_s
            shares = [round(100 * s / length_s, 6) if length_s > 0 else None for s in self._critical_s(span).values()]
            counts = plan.recorded[span.step], plan.inferred[span.step]
            rows.append((span.step, span.traced_ns / 1000, round(length_s * US_PER_S, 3), *shares, *counts))
        times = ("traced_us", "predicted_us", *(f"critical_{part}_pct" for part in PARTS))
        schema = {"step": WHOLE, **dict.fromkeys(times, REAL), "recorded_waits": WHOLE, "inferred_waits": WHOLE}
        return pl.DataFrame(rows, schema, orient="row")

    def chrome_trace(self, numbers: Sequence[int], step: int | None = None) -> dict[str, Any]:
        """Some ranks' retimed steps, or one of them, with each step's critical path marked."""
        nodes, windows = self.graph.nodes, {}
        critical: set[int] = set()
        marks = []
        for number in numbers:
            lane = self._ranks[number].lane
            spans = [span for span in self._spans(number) if step in (None, span.step)]
            for span in spans:
                critical.update(self.graph.critical_path(span.last, span.start_s))
                name, seconds = (
                    "trace" if span.step is None else f"step {span.step}",
                    nodes[span.last].end_s - span.start_s,
                )
                marks.append(self.graph.place(name, "step", lane, "steps", seconds, span.start_s, None))
            if spans:
                windows[lane] = spans[0].start_s, nodes[spans[-1].last].end_s
        shown = (
            index
            for index, node in enumerate(nodes)
            if node.lane in windows
            and (node.seconds > 0 or node.part != "host")
            and node.end_s >= windows[node.lane][0] and node.start_s < windows[node.lane][1]
        )  # fmt: skip
        return self.graph.chrome_trace(dict.fromkeys([*marks, *shown]), critical)
