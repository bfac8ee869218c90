"""CUDA graphs, used only after they have been seen to compute what the plain function does."""

import logging
import threading
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from usp_ros.model.checkpoint import relative_error

Function = Callable[..., tuple[Tensor, ...]]
Capture = Callable[[Function, Sequence[Tensor]], Function]

_log = logging.getLogger(__name__)
# Low-precision kernels are not bit-exact from run to run; a stale buffer is wrong by far more.
_TOLERANCE = 0.05
# Each graph keeps its own activations, so shapes past this many run plainly.
_MOST_GRAPHS = 8
_capturing = threading.Lock()


def cuda_graph(function: Function, inputs: Sequence[Tensor]) -> Function:
    buffers = [tensor.clone() for tensor in inputs]
    graph = torch.cuda.CUDAGraph()
    stream = torch.cuda.Stream(priority=torch.cuda.current_stream().priority)
    # Thread-local, so that the other thread may go on using the GPU meanwhile.
    with _capturing, torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        outputs = function(*buffers)

    def replay(*values: Tensor) -> tuple[Tensor, ...]:
        torch._foreach_copy_(buffers, list(values))
        graph.replay()
        return tuple(output.clone() for output in outputs)

    return replay


class Graphs:
    """One checked graph for each key and set of input shapes.

    A graph holds its tensors' addresses. Weights and state are only ever changed in place, so it outlives a
    reset or a load.
    """

    def __init__(self, name: str, capture: Capture | None, state: Callable[[], Sequence[Tensor]] = tuple) -> None:
        self.name, self.capture = name, capture
        self._state = state  # what the function changes
        self.captured: dict[Hashable, Function] = {}

    def run(self, key: Hashable, function: Function, *inputs: Tensor) -> tuple[Tensor, ...]:
        key = (key, *(tensor.shape for tensor in inputs))
        if key not in self.captured and self.capture and len(self.captured) < _MOST_GRAPHS:
            try:
                self.captured[key] = self._checked(self.capture, function, inputs)
            except RuntimeError as error:
                _log.warning("%s runs without CUDA graphs: %s", self.name, str(error).partition("\n")[0])
                self.capture = None
        return self.captured.get(key, function)(*inputs)

    def _checked(self, capture: Capture, function: Function, inputs: Sequence[Tensor]) -> Function:
        state = self._state()
        before = [tensor.detach().clone() for tensor in state]

        def undo() -> None:
            for tensor, saved in zip(state, before, strict=True):
                tensor.detach().copy_(saved)

        try:
            expected = function(*inputs)
            undo()
            captured = capture(function, inputs)
            undo()
            for ours, plain in zip(captured(*inputs), expected, strict=True):
                if not (error := relative_error(ours, plain)) <= _TOLERANCE:
                    raise RuntimeError(f"the graph differs from the plain path by {error:.2g}")
            return captured
        finally:
            undo()
