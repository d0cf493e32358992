"""What each host call and each kernel of a trace waited for: as recorded where the trace says, else inferred.

Of all that a task waits for, the one that was ready last keeps the delay that the trace shows, and the others get the
usual delay. So unchanged work gives the traced times back, and changed work moves only what depends on it.
"""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from sys import intern
from typing import NamedTuple

import polars as pl

from calib.timeline.host_calls import in_launch_order

# Chosen by reading real traces, not fitted. In those, kernels of one stream overlap by up to 4 us.
SKEW_NS = 5_000  # by which the device's time stamps may disagree with each other, or with the host's
LATE_NS = 10_000  # what starts or returns this much later than usual was waiting for something
WAKE_NS = 50_000  # the longest delay between the end of some work and the start of what it held up
HANDOVER_NS = 100_000  # a thread that is quiet for this long may be waiting for another
DEEP_QUEUE = 256  # with this many kernels unfinished, a slow launch was waiting for room in the driver's queue
SYNC_NS = 5_000  # the usual time from the end of some work to the return of a call that waited for it
LAUNCH_NS, GAP_NS = 10_000, 1_000  # from launch to start, and between queued kernels, if a trace never shows its own
RECENT_THREADS = 16  # among which a handover is looked for
THREAD = "thread"  # starts the name of a host's stream

Delays = dict[int, int]  # tasks, each with the ns that must pass after its end


class Task(NamedTuple):
    """A host call or a piece of device work, as it was traced."""

    name: str
    part: str  # host, compute, copy or communication
    stream: str  # or a host thread
    start_ns: int
    end_ns: int
    after: Delays
    work: int | None = None  # its row of the trace's work, if a replay can change its time


@dataclass(frozen=True)
class Plan:
    """A trace's tasks, each after those that it waits for. The first is the start of the trace."""

    tasks: list[Task]
    step_starts: dict[int | None, int] = field(default_factory=dict)  # the tasks of each marker's two ends
    step_ends: dict[int | None, int] = field(default_factory=dict)
    # By step: the waits between streams, and of the host for the device.
    recorded: Counter[int | None] = field(default_factory=Counter)
    inferred: Counter[int | None] = field(default_factory=Counter)


class _Call(NamedTuple):
    name: str
    kind: str
    part: str
    thread: str
    start_ns: int
    end_ns: int
    own_ns: int
    step: int | None
    work: int | None
    device_index: int | None
    own_stream: int | None
    waited_stream: int | None
    recorded_ns: int | None


class _Kernel(NamedTuple):
    name: str
    part: str
    op: str | None
    device_index: int | None
    stream: int | None
    start_ns: int
    end_ns: int
    work: int
    launch: int | None
    turn: int


@dataclass(eq=False)
class _Stream:
    name: str
    device_index: int | None
    tasks: list[int] = field(default_factory=list)
    launched_ns: list[int] = field(default_factory=list)
    ended_ns: list[int] = field(default_factory=list)
    waited: Counter["_Stream"] = field(default_factory=Counter)  # how many of each stream's tasks it has waited for
    told_to_wait: list[int] = field(default_factory=list)  # recorded waits, for its next task
    step: int | None = None

    def finished(self, moment_ns: int) -> int:
        """How many of its tasks had ended."""
        return bisect_right(self.ended_ns, moment_ns + SKEW_NS)

    def last_finished(self, moment_ns: int) -> list[int]:
        """The last task that had ended, if any had."""
        count = self.finished(moment_ns)
        return [self.tasks[count - 1]] if count else []


def plan(calls: pl.DataFrame, work: pl.DataFrame, began_ns: int) -> Plan:
    """The dependencies between a trace's `host_calls` and its work, which is in the order of its starts."""
    queued: dict[int, list[_Kernel]] = defaultdict(list)
    delays_ns = LAUNCH_NS, GAP_NS
    if "stream" in work.columns:
        delays_ns = _usual_delays_ns(work)
        for kernel in map(_Kernel._make, in_launch_order(work, calls).select(_Kernel._fields).iter_rows()):
            queued[kernel.turn].append(kernel)
    planner = _Planner(began_ns, *delays_ns, records_waits=calls["recorded_ns"].count() > 0)
    for kernel in queued[-1]:
        planner.add_kernel(kernel)
    for index, call in enumerate(map(_Call._make, calls.select(_Call._fields).iter_rows())):
        planner.add_call(call, queued.get(index, []))
    return planner.plan


def _usual_delays_ns(work: pl.DataFrame) -> tuple[int, int]:
    """The median time from a launch to its start on an idle stream, and between two kernels that were both queued."""
    start, launch = pl.col("start_ns"), pl.col("launch_ns")
    free = pl.col("end_ns").shift().over("device_index", "stream")
    latency, gap = (start - launch).filter(free < launch), (start - free).filter(launch + WAKE_NS < free)
    launch_ns, gap_ns = work.select(
        launch=latency.median().clip(upper_bound=WAKE_NS).fill_null(LAUNCH_NS),
        gap=gap.median().clip(0, LATE_NS).fill_null(GAP_NS),
    ).row(0)
    return int(launch_ns), int(gap_ns)


class _Planner:
    """Takes host calls in order, each with the work that it launched."""

    def __init__(self, began_ns: int, launch_ns: int, gap_ns: int, *, records_waits: bool) -> None:
        self.tasks = [Task("start", "host", "", began_ns, began_ns, {})]
        self.plan = Plan(self.tasks)
        self.launch_ns, self.gap_ns, self.records_waits = launch_ns, gap_ns, records_waits
        self.streams: dict[tuple[int | None, int | None], _Stream] = {}
        self.calls: list[int] = []
        self.last_call: dict[str, int] = {}  # by thread, the most recent last
        self.current_stream: dict[str, _Stream] = {}  # where each thread last launched anything but a collective
        self.open_waits: Counter[str] = Counter()  # each thread's calls to wait, on streams that weren't recorded
        self.step: int | None = None

    def _stream(self, device_index: int | None, number: int | None) -> _Stream:
        if (device_index, number) not in self.streams:
            self.streams[device_index, number] = _Stream(f"device {device_index}, stream {number}", device_index)
        return self.streams[device_index, number]

    def _ready_ns(self, usual: Delays) -> int:
        return max(self.tasks[task].end_ns + delay for task, delay in usual.items())

    def _add(self, task: Task) -> int:
        """Add a task whose delays are the usual ones, and make them agree with its traced start."""
        after, tasks, last, ready_ns = task.after, self.tasks, 0, None
        for other, delay in after.items():
            end_ns = tasks[other].end_ns
            after[other] = min(delay, task.start_ns - end_ns)
            if ready_ns is None or end_ns + delay > ready_ns:
                last, ready_ns = other, end_ns + delay
        after[last] = task.start_ns - tasks[last].end_ns
        tasks.append(task)
        return len(tasks) - 1

    # The host

    def add_call(self, call: _Call, kernels: list[_Kernel]) -> None:
        """Add a call, its work, and if it may have waited for the device, its return."""
        may_block = self._may_block(call)
        end_ns = min(call.end_ns, call.start_ns + call.own_ns) if may_block else call.end_ns
        name, thread = intern(call.name), intern(f"{THREAD} {call.thread.rpartition(':')[2]}")
        task = self._add(
            Task(name, intern(call.part), thread, call.start_ns, end_ns, self._called_after(call), call.work)
        )
        self.calls.append(task)
        if call.kind == "step_start":
            self.step, self.plan.step_starts[call.step] = call.step, task
        elif call.kind == "step_end":
            self.plan.step_ends[call.step] = task
        elif call.kind == "stream_wait":
            self._note_wait(call)

        earlier = self._blocked_by(call) if may_block else []
        own = [self.add_kernel(kernel, call) for kernel in kernels]
        if may_block:
            copies = [copy for copy in own if self._waits_for_its_copy(call, self.tasks[copy])]
            self.plan.inferred[self.step] += len(copies)
            after = {task: 0} | dict.fromkeys(earlier + copies, SYNC_NS)
            task = self._add(Task(name, "host", thread, call.end_ns, call.end_ns, after))
        self.last_call.pop(call.thread, None)
        self.last_call[call.thread] = task

    def _may_block(self, call: _Call) -> bool:
        if call.kind != "launch":
            return call.kind in ("device_sync", "sync", "memory")
        return call.end_ns - call.start_ns > call.own_ns + LATE_NS and self._queue_is_deep(call.end_ns)

    def _queue_is_deep(self, moment_ns: int) -> bool:
        return sum(len(stream.tasks) - stream.finished(moment_ns) for stream in self.streams.values()) >= DEEP_QUEUE

    def _called_after(self, call: _Call) -> Delays:
        """The thread's last call, and another thread's if this one was waiting for it, as for a backward pass."""
        own = self.last_call.get(call.thread, 0)
        since_ns = self.tasks[own].end_ns
        quiet_ns, after = call.start_ns - since_ns, {own: 0}
        if quiet_ns >= HANDOVER_NS or not own:
            for other in islice(reversed(self.last_call.values()), RECENT_THREADS):
                task = self.tasks[other]
                ran_meanwhile, woke_it = task.start_ns >= since_ns, call.start_ns - task.end_ns < quiet_ns / 10
                if since_ns < task.end_ns <= call.start_ns and (ran_meanwhile or woke_it):
                    after[other] = 0
        return after

    def _recorded_work(self, call: _Call) -> list[int]:
        """The last work that the awaited stream had been given when its event was recorded."""
        stream = self._stream(call.device_index, call.waited_stream)
        count = bisect_left(stream.launched_ns, call.recorded_ns or 0)
        return [stream.tasks[count - 1]] if count else []

    def _note_wait(self, call: _Call) -> None:
        if call.recorded_ns is not None and call.own_stream is not None:
            self._stream(call.device_index, call.own_stream).told_to_wait += self._recorded_work(call)
        elif not self.records_waits:
            self.open_waits[call.thread] += 1

    def _blocked_by(self, call: _Call) -> list[int]:
        """The earlier work that had to end before a call could return."""
        current, known = self.current_stream.get(call.thread), self.plan.recorded
        if call.kind == "device_sync":
            device_index = current.device_index if current else call.device_index
            streams = [stream for stream in self.streams.values() if device_index in (None, stream.device_index)]
            tasks = [stream.tasks[-1] for stream in streams if stream.tasks]
        elif call.kind == "sync" and call.recorded_ns is not None:
            tasks = self._recorded_work(call)
        elif call.kind == "sync" and call.own_stream is not None:
            tasks = self._stream(call.device_index, call.own_stream).tasks[-1:]
        else:
            known, tasks = self.plan.inferred, []
            if call.kind == "sync" and current:
                tasks = current.last_finished(call.end_ns)
            if call.end_ns - call.start_ns > call.own_ns + LATE_NS:
                tasks += self._just_ended(call.end_ns, since_ns=call.start_ns)
        known[self.step] += bool(tasks)
        return tasks

    @staticmethod
    def _waits_for_its_copy(call: _Call, copy: Task) -> bool:
        """A copy to pageable memory blocks, though its call says Async."""
        blocks = "Async" not in call.name or "-> Pageable" in copy.name
        return call.kind == "memory" and blocks and copy.end_ns <= call.end_ns + SKEW_NS

    def _just_ended(self, moment_ns: int, *, since_ns: int, but: _Stream | None = None) -> list[int]:
        """The work that ended last before a moment, if that was so shortly before as to be the likely cause."""
        ended = [task for each in self.streams.values() if each is not but for task in each.last_finished(moment_ns)]
        last = max(ended, key=lambda task: self.tasks[task].end_ns, default=None)
        return [] if last is None or self.tasks[last].end_ns <= max(since_ns, moment_ns - WAKE_NS) else [last]

    # The device

    def add_kernel(self, kernel: _Kernel, call: _Call | None = None) -> int:
        """Add work that follows its launch, the work before it on its stream, and what the stream was told to await."""
        stream = self._stream(kernel.device_index, kernel.stream)
        after = {stream.tasks[-1]: self.gap_ns} if stream.tasks else {}
        if kernel.launch is not None:
            launch = self.tasks[self.calls[kernel.launch]]
            after[self.calls[kernel.launch]] = self.launch_ns - (launch.end_ns - launch.start_ns)
        elif not after or kernel.start_ns - self._ready_ns(after) > WAKE_NS:  # some call must have launched it
            after[self.calls[-1] if call and call.start_ns <= kernel.start_ns else 0] = 0

        if stream.told_to_wait:
            after |= dict.fromkeys(stream.told_to_wait, self.gap_ns)
            self.plan.recorded[self.step] += len(stream.told_to_wait)
            stream.told_to_wait = []
        if len(self.streams) > 1:
            inferred = [] if self.records_waits or call is None else list(self._awaited(kernel, stream, call.thread))
            after |= dict.fromkeys(inferred, self.gap_ns)
            if kernel.start_ns - (ready_ns := self._ready_ns(after)) > LATE_NS:
                inferred += self._just_ended(kernel.start_ns, since_ns=ready_ns, but=stream)
                after |= dict.fromkeys(inferred, self.gap_ns)
            if inferred:
                self.plan.inferred[self.step] += len(inferred)

        name, part = intern(kernel.name), intern(kernel.part)  # a name may be thousands of characters long
        task = self._add(Task(name, part, stream.name, kernel.start_ns, kernel.end_ns, after, kernel.work))
        stream.tasks.append(task)
        stream.launched_ns.append(call.start_ns if call else self.tasks[0].start_ns)
        stream.ended_ns.append(max([kernel.end_ns, *stream.ended_ns[-1:]]))
        if call and kernel.launch is not None and kernel.part != "communication":
            self.current_stream[call.thread] = stream
        return task

    def _awaited(self, kernel: _Kernel, stream: _Stream, thread: str) -> Iterator[int]:
        """The waits that PyTorch's use of streams implies, though they may have cost nothing in the trace.

        Only work that had ended before the kernel started is ever taken.
        """
        waits = self.open_waits.pop(thread, 0)
        if kernel.part == "communication":  # it reads what was computed before its launch
            yield from self._latest_computed(stream, kernel.start_ns)
            return
        if kernel.part == "compute" and (kernel.op == "optimizer" or stream.step != self.step):
            stream.step = self.step  # an update, or the next step, needs every gradient
            for other in self._collective_streams(stream, kernel.start_ns):
                yield self._await(stream, other, other.finished(kernel.start_ns))
        for _ in range(waits):  # each call to wait is for the oldest collective that hasn't been waited for
            others = self._collective_streams(stream, kernel.start_ns)
            if not others:
                yield from self._latest_computed(stream, kernel.start_ns)
                return
            oldest = min(others, key=lambda other: other.tasks[stream.waited[other]])
            yield self._await(stream, oldest, stream.waited[oldest] + 1)

    def _unawaited(self, stream: _Stream, moment_ns: int) -> list[_Stream]:
        others = (other for other in self.streams.values() if other is not stream)
        return [other for other in others if other.finished(moment_ns) > stream.waited[other]]

    def _is_collective(self, stream: _Stream) -> bool:
        return self.tasks[stream.tasks[-1]].part == "communication" and stream not in self.current_stream.values()

    def _collective_streams(self, stream: _Stream, moment_ns: int) -> list[_Stream]:
        return [other for other in self._unawaited(stream, moment_ns) if self._is_collective(other)]

    def _latest_computed(self, stream: _Stream, moment_ns: int) -> list[int]:
        others = [
            other
            for other in self._unawaited(stream, moment_ns)
            if other.device_index == stream.device_index and not self._is_collective(other)
        ]
        latest = max(others, key=lambda other: other.last_finished(moment_ns), default=None)
        return [self._await(stream, latest, latest.finished(moment_ns))] if latest else []

    @staticmethod
    def _await(stream: _Stream, other: _Stream, count: int) -> int:
        stream.waited[other] = count
        return other.tasks[count - 1]
