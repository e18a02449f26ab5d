"""A plain network and its likelihood as one pure function of named tensors."""

import copy
import inspect
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from numbers import Integral
from typing import Any

from torch import Tensor, nn
from torch.distributions import Distribution
from torch.func import functional_call

from ..effects.products import AnyLayout
from .likelihoods import Likelihood

__all__ = ["LIKELIHOOD", "NOISE", "Network", "Weights"]

Weights = dict[str, Tensor]

LIKELIHOOD = "likelihood."
"""What the names of a likelihood's own parameters start with."""

NOISE = LIKELIHOOD + "noise_exponent"
"""The learned noise of a Gaussian likelihood."""

_LAYERS = nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d


class Network:
    """Runs `module` on weights that it is handed. The module keeps its own weights, buffers and mode.

    If `forward` takes a `head`, it is passed one. If the module also has a `heads` list, each task
    uses only its own entry of it.
    """

    def __init__(self, module: nn.Module, likelihood: Likelihood) -> None:
        if not isinstance(module, nn.Module):
            raise ValueError(f"Expected a torch.nn.Module, not {module!r}.")
        self.module, self.likelihood = module, likelihood
        self.takes_head = "head" in inspect.signature(module.forward).parameters
        self.has_kernels = any(isinstance(layer, nn.Conv2d) for layer in module.modules())

    @property
    def heads(self) -> int | None:
        """How many heads there are, or `None` if only the module's `forward` knows."""
        if not self.takes_head:
            return 1
        heads = getattr(self.module, "heads", None)
        return len(heads) if isinstance(heads, nn.ModuleList) else None

    def head_number(self, head: Any) -> int:
        count = self.heads
        if head is None and (count or 1) == 1:
            return 0
        head = head.item() if isinstance(head, Tensor) and head.numel() == 1 else head
        if not isinstance(head, Integral) or int(head) < 0 or (count is not None and int(head) >= count):
            known = "one head, 0" if count == 1 else f"heads 0 to {count - 1}" if count else "numbered heads"
            raise ValueError(f"Unknown head {head!r}: the network has {known}. Pass one of them as head=.")
        return int(head)

    def head_of(self, name: str) -> int | None:
        """The head that a tensor belongs to, or `None` if all tasks share it."""
        return int(name.split(".")[1]) if self.takes_head and self.heads and name.startswith("heads.") else None

    def parameters(self) -> dict[str, nn.Parameter]:
        named = dict(self.module.named_parameters())
        if isinstance(self.likelihood, nn.Module):
            named |= dict(self.likelihood.named_parameters(LIKELIHOOD.rstrip(".")))
        return named

    def tensors(self) -> Weights:
        """The module's own parameters and buffers."""
        return {name: t.detach() for name, t in (self.parameters() | dict(self.module.named_buffers())).items()}

    def redrawn_tensors(self) -> Weights:
        """`tensors` after each layer's `reset_parameters`, on a copy. Others keep their values."""
        module = copy.deepcopy(self.module)
        for layer in reversed(list(module.modules())):  # parents last, so that their own rule stands
            if hasattr(layer, "reset_parameters"):
                layer.reset_parameters()  # type: ignore[operator]
            elif isinstance(layer, nn.MultiheadAttention) and layer.in_proj_weight is not None:
                nn.init.xavier_uniform_(layer.in_proj_weight)
        return Network(module, self.likelihood).tensors()

    def layers(self) -> dict[str, str]:
        """The linear or convolutional layer of each weight and bias that belongs to only one."""
        owners = Counter(id(p) for _, p in self.module.named_parameters(remove_duplicate=False))
        return {
            name: prefix
            for prefix, layer in self.module.named_modules()
            if type(layer) in _LAYERS
            for name, parameter in layer.named_parameters(prefix, recurse=False)
            if owners[id(parameter)] == 1 and name.rpartition(".")[2] in ("weight", "bias")
        }

    def outputs(
        self, weights: Mapping[str, Tensor], x: Tensor, head: int, training: bool = False, statistics: bool = False
    ) -> Tensor:
        """The module's outputs. With `statistics`, BatchNorm uses the batch's and updates those in `weights`."""
        own = {name: weight for name, weight in weights.items() if not name.startswith(LIKELIHOOD)}
        with self._mode(training, statistics), AnyLayout() if self.has_kernels else nullcontext():
            # A module may change its input in place. Where it does not, a replay leaves this copy out.
            return functional_call(self.module, own, (x.clone(),), {"head": head} if self.takes_head else {})

    def distribution(self, weights: Mapping[str, Tensor], outputs: Tensor) -> Distribution:
        own = {name.removeprefix(LIKELIHOOD): w for name, w in weights.items() if name.startswith(LIKELIHOOD)}
        return functional_call(self.likelihood, own, (outputs,)) if own else self.likelihood(outputs)  # type: ignore[arg-type]

    @contextmanager
    def _mode(self, training: bool, statistics: bool) -> Iterator[None]:
        flipped = [
            layer
            for layer in self.module.modules()
            if layer.training != (training and (statistics or not getattr(layer, "track_running_stats", False)))
        ]
        for layer in flipped:
            layer.training = not layer.training
        try:
            yield
        finally:
            for layer in flipped:
                layer.training = not layer.training

    def inputs(self, x: Tensor, like: Tensor) -> Tensor:
        """`x` on the device of the weight `like`, and in its precision unless `x` holds an embedding's indices."""
        is_index = not x.is_floating_point() and any(
            isinstance(layer, nn.Embedding | nn.EmbeddingBag) for layer in self.module.modules()
        )
        return x.to(like.device, x.dtype if is_index else like.dtype)
