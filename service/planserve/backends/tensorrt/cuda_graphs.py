"""Launches an execution context's kernels as one CUDA graph while its input shapes are fixed."""

from collections.abc import Callable

from planserve.backends.cuda.driver import Graph, Stream

# TensorRT needs one ordinary enqueue after a change of shapes. A capture costs several more, so it
# waits until the shapes have recurred.
ENQUEUES_BEFORE_CAPTURE = 3


class GraphLauncher:
    """Holds at most one graph, which is valid only until the context's next change of shapes.

    A graph refers to context state that a change of shapes overwrites. TensorRT leaves a later
    replay undefined, even if the context has returned to the captured shapes.
    """

    def __init__(self, stream: Stream, enqueue: Callable[[], bool]) -> None:
        self.can_capture = True
        self._stream = stream
        self._enqueue = enqueue
        self._graph: Graph | None = None
        self._enqueue_count = 0  # since the last change of shapes

    def launch_batch(self) -> bool:
        """Start the context's batch. Returns False if TensorRT rejects it."""
        if not self._graph and self.can_capture and self._enqueue_count >= ENQUEUES_BEFORE_CAPTURE:
            self._graph = self._stream.capture(self._enqueue)
            self.can_capture = self._graph is not None  # fails on internal data-dependent shapes
        if not self._graph:
            self._enqueue_count += 1
            return self._enqueue()
        self._graph.launch(self._stream)
        return True

    def discard_graph(self) -> None:
        """Call before any change to the context's profile, shapes or tensor addresses."""
        if self._graph:
            self._graph.close()
        self._graph, self._enqueue_count = None, 0
