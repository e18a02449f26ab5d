"""The gradient of each example's log likelihood, without a backward pass for each."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..distributions.precision import as_matrix, rotate
from .stand_in import Layer, Owner, ReusedWeight, StandIn, plain

__all__ = ["ExampleGradients", "Gradients", "Scores"]

Scores = Callable[[Mapping[str, Tensor], Tensor], Tensor]
"""From weights and the numbers of some rows to those rows' log likelihoods."""

_MOST_NUMBERS = 2**24
"""Per-example gradients are formed a few examples at a time, so that they hold no more than this."""

_MOST_PAIRED = 6
"""Up to this many places, a sum over their pairs costs less than forming each example's gradient."""

_NORMS = functional.batch_norm, functional.group_norm, functional.layer_norm


@dataclass(frozen=True)
class Gradients:
    """Some examples' gradients as matrices: `dense[n]`, or `outputs[n].T @ inputs[n]`, a sum over a few places."""

    dense: Any = None
    outputs: Any = None
    inputs: Any = None

    def squares(self, rows: Tensor | None, columns: Tensor | None) -> Tensor:
        """The sum of their squares in a basis."""
        if self.dense is not None:
            return rotate(self.dense, rows, columns).square().sum(0)
        outputs, inputs = rotate(self.outputs, None, rows), rotate(self.inputs, None, columns)
        if (places := outputs.shape[1]) == 1:
            return outputs[:, 0].square().T @ inputs[:, 0].square()
        a, b = torch.triu_indices(places, places, device=outputs.device)
        pairs = outputs[:, a] * outputs[:, b] * (1 + (a != b))[:, None]
        return (pairs.flatten(0, 1).T @ (inputs[:, a] * inputs[:, b]).flatten(0, 1)).clamp_(min=0)

    def moment(self, side: int) -> Tensor:
        """The sum of G G^T for side 0, or of G^T G for side 1."""
        if self.dense is not None:
            stacked = (self.dense if side else self.dense.mT).flatten(0, 1)
        else:  # With other^T = Q R, the orthonormal Q drops out.
            own, other = (self.inputs, self.outputs) if side else (self.outputs, self.inputs)
            is_single = own.shape[1] == 1
            stacked = own * other.norm(dim=2, keepdim=True) if is_single else torch.linalg.qr(other.mT, "r").R @ own
            stacked = stacked.flatten(0, 1)
        return stacked.T @ stacked


class ExampleGradients:
    """Gives the gradients of `blocks`, each of which names a parameter, or a layer's weight and then its bias.

    Linear, convolutional and normalisation layers that run once share one backward pass. Any other
    parameter goes through `vmap`, or through a loop where a layer refuses that.
    """

    def __init__(self, values: Mapping[str, Tensor], blocks: Sequence[tuple[str, ...]]) -> None:
        self.values, self.blocks = {name: value.detach() for name, value in values.items()}, blocks
        self.slow: set[str] = set()
        self.vectorise = True

    def __call__(self, scores: Scores, count: int) -> Iterator[tuple[int, Gradients]]:
        """Pairs of a block's number and the gradients of some of `count` examples."""
        with torch.enable_grad():
            taps = self._tap(scores, count)
        for number, names in enumerate(self.blocks):
            if names[0] not in self.slow:
                yield from ((number, gradients) for gradients in taps.gradients(names))
        if self.slow:
            size = sum(self.values[name].numel() for name in self.slow)
            for rows in torch.arange(count).split(max(1, _MOST_NUMBERS // size)):
                each = self._one_by_one(scores, rows)
                for number, names in enumerate(self.blocks):
                    if names[0] in self.slow:
                        yield number, Gradients(as_matrix([each[name] for name in names], 1))

    def _tap(self, scores: Scores, count: int) -> "_Taps":
        while True:
            taps = _Taps(self.values, count)
            fast = [name for names in self.blocks for name in names if name not in self.slow]
            try:
                taps.differentiate(scores(self.values | {n: taps.stand_in(n) for n in fast}, torch.arange(count)).sum())
                return taps
            except ReusedWeight as weight:
                self.slow.update(name for names in self.blocks if set(weight.args) & set(names) for name in names)

    def _one_by_one(self, scores: Scores, rows: Tensor) -> dict[str, Tensor]:
        slow = {name: self.values[name] for name in self.slow}

        def score(values: dict[str, Tensor], row: Tensor) -> Tensor:
            return scores(self.values | values, row[None]).sum()

        if self.vectorise:
            try:
                with warnings.catch_warnings():
                    warnings.filterwarnings("error", "There is a performance drop")
                    return torch.vmap(torch.func.grad(score), (None, 0))(slow, rows)
            except (RuntimeError, ValueError, UserWarning):
                self.vectorise = False
        leaves = {name: value.clone().requires_grad_() for name, value in slow.items()}
        with torch.enable_grad():
            each = [
                torch.autograd.grad(score(leaves, row), list(leaves.values()), materialize_grads=True) for row in rows
            ]
        return {name: torch.stack(column) for name, column in zip(leaves, zip(*each, strict=True), strict=True)}


class _Taps(Owner):
    """Keeps each layer's input and, after the backward pass, the gradient at its output."""

    def __init__(self, values: Mapping[str, Tensor], count: int) -> None:
        self.values, self.count = values, count
        self.inputs: dict[str, Callable[[slice], Tensor] | None] = {}
        self.outputs: dict[str, Tensor] = {}
        self.is_affine: set[str] = set()

    def value(self, name: str) -> Tensor:
        raise ReusedWeight(name)

    def _claim(self, x: Tensor, *weights: Any) -> list[Any]:
        names = [weight.site for weight in weights if isinstance(weight, StandIn)]
        if len(x) != self.count or self.outputs.keys() & names:
            raise ReusedWeight(*names)
        return [self.values[weight.site] if isinstance(weight, StandIn) else weight for weight in weights]

    def layer(self, func: Layer, x: Tensor, weight: StandIn, bias: Any, *options: Any) -> Tensor | None:
        # A sequence may have its batch on any axis, so only a table of rows is safe for a linear layer.
        is_linear = func is functional.linear
        if x.dim() != 2 if is_linear else (options[3] != 1 or isinstance(options[1], str)):
            return None
        kernel, offset = self._claim(x, weight, bias)
        output = func(x, kernel, offset, *options).requires_grad_()
        x = x.detach()
        self.inputs[weight.site] = (
            (lambda s: x[s, None]) if is_linear else lambda s: _patches(x[s], kernel, *options[:3])
        )
        self.outputs |= {part.site: output for part in (weight, bias) if isinstance(part, StandIn)}
        return output.clone()  # The network may change its copy in place.

    def other(self, func: Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
        if func not in _NORMS or (func is functional.layer_norm and args[0].dim() != 2):
            return None
        parts = [kwargs["weight"], kwargs.get("bias")]
        output = func(*plain(args), **kwargs | {"weight": None, "bias": None})
        for part, value in zip(parts, self._claim(args[0], *parts), strict=True):
            if value is None:
                continue
            # Each example gets its own copy of the parameter, and so its own gradient.
            copy = value.expand(self.count, *value.shape).requires_grad_()
            if isinstance(part, StandIn):
                self.outputs[part.site] = copy
                self.is_affine.add(part.site)
            spread = copy.view(*copy.shape, *[1] * (output.dim() - 2))
            output = output * spread if part is parts[0] else output + spread
        return output

    def differentiate(self, total: Tensor) -> None:
        if self.outputs:
            gradients = torch.autograd.grad(total, list(self.outputs.values()), materialize_grads=True)
            self.outputs = dict(zip(self.outputs, gradients, strict=True))

    def gradients(self, names: tuple[str, ...]) -> Iterator[Gradients]:
        if names[0] not in self.outputs:  # This task does not use them.
            return
        outputs, read = self.outputs[names[0]], self.inputs.get(names[0])
        if read is None:
            summed = outputs if names[0] in self.is_affine else outputs.reshape(*outputs.shape[:2], -1).sum(-1)
            yield Gradients(as_matrix([summed], 1))
            return
        outputs = outputs.reshape(*outputs.shape[:2], -1)
        kernel, places = self.values[names[0]], outputs.shape[2]
        is_paired = places <= _MOST_PAIRED
        height = places**2 if is_paired else max(len(kernel), places)
        step = self.count if places == 1 else max(1, _MOST_NUMBERS // (kernel[0].numel() * height))
        for start in range(0, self.count, step):
            rows = slice(start, start + step)
            inputs = functional.pad(read(rows), (0, 1), value=1.0) if len(names) > 1 else read(rows)
            yield Gradients(None, outputs[rows].mT, inputs) if is_paired else Gradients(outputs[rows] @ inputs)


def _patches(
    x: Tensor, kernel: Tensor, stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int]
) -> Tensor:
    """(examples, places, inputs): what a convolution's kernel sees at each place."""
    sizes = kernel.shape[2:]
    x = functional.pad(x, [amount for amount in reversed(padding) for _ in range(2)])
    for axis, (size, step, gap) in enumerate(zip(sizes, stride, dilation, strict=True), 2):
        x = x.unfold(axis, gap * (size - 1) + 1, step)[..., ::gap]
    return x.movedim(1, 1 + len(sizes)).reshape(len(x), -1, kernel[0].numel())
