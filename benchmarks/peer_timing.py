"""Times the peers' calls by the method of `bench`."""

from __future__ import annotations

import statistics
import sys
import time
from collections.abc import Iterator
from typing import Any

from peer_row import NO_GRAPH, Call, Row

GPU_ROUNDS, PAUSE_SECONDS, BURST_MS = 3, 0.1, 20
CPU_ROUNDS, CPU_ROUND_SECONDS = 5, 0.4


class Timer:
    """Times a call as `bench` times its own: a few as one CUDA graph, or each by itself."""

    def __init__(self, call: Call, calls: int) -> None:
        import torch

        self.calls = max(calls, 1)
        self.launch = call
        self.cuda: Any = torch.cuda
        for _ in range(2):  # The first calls build plans and allocate, which a capture must not.
            call()
        self.cuda.synchronize()
        if calls != NO_GRAPH:
            graph = self.cuda.CUDAGraph()
            with self.cuda.graph(graph):
                for _ in range(calls):
                    call()
            self.launch = graph.replay

    def round_ms(self) -> float:
        time.sleep(PAUSE_SECONDS)
        launches = min(max(int(BURST_MS / self.launch_ms(2)), 3), 100)
        self.launch()  # The GPU is then busy when the clock starts.
        return self.launch_ms(launches) / self.calls

    def launch_ms(self, launches: int) -> float:
        start, stop = (self.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        for _ in range(launches):
            self.launch()
        stop.record()
        stop.synchronize()
        return float(start.elapsed_time(stop)) / launches


def time_on_gpu(rows: list[Row]) -> Iterator[tuple[Row, dict[str, float]]]:
    for row in rows:
        calls = row.calls()  # Holds the inputs for as long as the graphs read them.
        timers = {}
        for peer, (call,) in calls.items():
            try:
                timers[peer] = Timer(call, row.calls_per_graph)
            except RuntimeError as error:
                print(f"{row.name}: {peer} cannot run it: {error}", file=sys.stderr)
        rounds = [{peer: t.round_ms() for peer, t in timers.items()} for _ in range(GPU_ROUNDS)]
        yield row, {peer: statistics.median(r[peer] for r in rounds) for peer in timers}


def fastest_ms(calls: list[Call]) -> float:
    seconds: list[float] = []
    while sum(seconds) < CPU_ROUND_SECONDS:
        for call in calls:
            start = time.perf_counter()
            call()
            seconds.append(time.perf_counter() - start)
    return 1000 * min(seconds)


def time_on_cpu(rows: list[Row]) -> Iterator[tuple[Row, dict[str, float]]]:
    calls = {row: row.calls()["torch"] for row in rows}
    rounds = [{row: fastest_ms(calls[row]) for row in rows} for _ in range(CPU_ROUNDS)]
    for row in rows:
        yield row, {"torch": min(r[row] for r in rounds)}
