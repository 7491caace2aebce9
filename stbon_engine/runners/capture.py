"""Record a function's CUDA kernels once, and replay them with one launch."""

from collections.abc import Callable
from typing import Any
from weakref import WeakSet

import torch
from numpy.typing import NDArray
from torch import Tensor

from stbon_engine.devices import upload

Step = Callable[[], Tensor]
Capture = Callable[[Step], Step]


class Graph:
    """A function of fixed shapes, which reads all that changes from one table on the device."""

    def __init__(self, capture: Capture, run: Callable[[Tensor], Tensor], table: Tensor) -> None:
        """It runs once on `table` as it is given, which must do no harm."""
        self._table = table
        self._replay = capture(lambda: run(table))

    def __call__(self, table: NDArray[Any]) -> Tensor:
        upload(table, self._table.device, into=self._table)
        return self._replay()


def uncaptured(step: Step) -> Step:
    return step


class GraphCapture:
    """Its graphs share one memory pool: each one's output is valid until another is replayed."""

    def __init__(self) -> None:
        self._graphs: WeakSet[torch.cuda.CUDAGraph] = WeakSet()
        self._stream = torch.cuda.Stream()

    def __call__(self, step: Step) -> Step:
        graph, main = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        # A pool ends with its last graph, so a new graph joins that of one that is alive.
        pool = next((other.pool() for other in self._graphs), None)
        self._stream.wait_stream(main)
        try:
            with torch.cuda.stream(self._stream):
                step()  # Kernels compile and workspaces are made outside the capture.
                # Other threads, such as an embedding model's, may go on using the GPU.
                graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    output = step()
                finally:
                    graph.capture_end()
        finally:
            main.wait_stream(self._stream)
        self._graphs.add(graph)

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay
