"""A function of tensors that is recorded once for each shape of its inputs, and replayed from then on."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .program import Program, varying_operations
from .purity import python_state
from .recording import Recording, View

__all__ = ["LEAST_REPLAYED", "Replayed"]

Results = dict[Any, Tensor]

LEAST_REPLAYED = 20
"""Fewer calls would not repay their recording."""

_MOST_SHAPES = 4
_MOST_LEARNED_BYTES = 64_000_000
"""A replay keeps several results as large as the learned tensors. Past this, Python's share is small anyway."""


class Replayed:
    """Calls `function`, or replays it where that must give the same results, and so draws the same random numbers.

    It is not replayed if a tensor that varies decides a branch or a shape, or if the code of `foreign` keeps
    any state or draws random numbers outside torch.

    Args:
        learned: tensors that change in place between all calls. Others may change in place now and then.
        foreign: whatever brings users' code into the call.
        compiled: whether a replay that leaves results out also goes through `torch.compile`.
    """

    def __init__(
        self, function: Callable[..., Results], learned: Sequence[Tensor], foreign: Any, compiled: bool = False
    ) -> None:
        self.function, self.learned, self.foreign, self.compiled = function, learned, foreign, compiled
        self.traces: dict[Any, _Trace] = {}
        self.is_warm, self.is_static = False, sum(tensor.nbytes for tensor in learned) <= _MOST_LEARNED_BYTES

    def __call__(self, *inputs: Tensor, wanted: tuple[Any, ...] | None = None) -> Results:
        """The function's results. A replay leaves out those whose keys are not `wanted`, and the work behind them."""
        shapes = tuple((x.shape, x.stride(), x.storage_offset(), x.dtype) for x in inputs)
        trace = self.traces.get(shapes)
        if trace and trace.is_current():
            return trace.replay(inputs, wanted, self.compiled and wanted is not None)
        if trace or not (self.is_warm and self.is_static) or len(self.traces) == _MOST_SHAPES:
            self.is_warm = True  # A first call fills caches and finds out which short cuts the model allows.
            return self.function(*inputs)
        before = python_state(self.foreign)
        if before is None:
            self.is_static = False
            return self.function(*inputs)
        recording = Recording(inputs)
        with recording.watching():
            results = self.function(*inputs)
        outputs = {key: recording.view(result) for key, result in results.items()}
        varying = varying_operations(recording, [recording.buffer(tensor) for tensor in self.learned])
        if recording.is_whole and varying is not None and python_state(self.foreign) == before:
            self.traces[shapes] = _Trace(recording, varying, outputs)
        else:
            self.is_static = False
        return results


class _Trace:
    def __init__(self, recording: Recording, varying: Any, outputs: dict[Any, View]) -> None:
        self.recording, self.varying, self.outputs = recording, varying, outputs
        self.programs: dict[Any, tuple[list[Any], Program]] = {}
        self.decisive = [(tensor, tensor._version) for tensor in recording.behind_inspected()]

    def is_current(self) -> bool:
        """Whether the tensors that decided the recorded path are as they were."""
        return all(tensor._version == version for tensor, version in self.decisive)

    def replay(self, inputs: Sequence[Tensor], wanted: tuple[Any, ...] | None, fuse: bool) -> Results:
        if wanted not in self.programs:
            keys = [key for key in self.outputs if wanted is None or key in wanted]
            outputs = [self.outputs[key] for key in keys]
            self.programs[wanted] = keys, Program(self.recording, self.varying, outputs, fuse)
        keys, program = self.programs[wanted]
        # Some kernels keep what their gradient needs only while gradients are enabled.
        with torch.inference_mode(), torch.enable_grad():
            return dict(zip(keys, program(*inputs), strict=True))
