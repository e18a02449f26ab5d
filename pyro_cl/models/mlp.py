"""Networks with a head per task."""

import itertools
from collections.abc import Callable, Sequence

from torch import Tensor, nn

from ..settings import check_count, check_number

__all__ = ["MLP", "MultiHead"]


class MultiHead(nn.Module):
    """Any network as the shared body of linear heads.

    Args:
        features: how many numbers `body` returns for each example.
        outputs: the size of each head, or one size for all `heads` of them.
    """

    def __init__(self, body: nn.Module, features: int, outputs: int | Sequence[int], heads: int = 1) -> None:
        super().__init__()
        check_count("heads", heads)
        self.body, self.features, self.heads = body, features, nn.ModuleList()
        for size in outputs if isinstance(outputs, Sequence) else [outputs] * heads:
            self.add_head(size)

    def add_head(self, outputs: int) -> int:
        """Add a head, also between the updates of a learner, and return its number."""
        check_count("outputs", outputs)
        self.heads.append(nn.Linear(self.features, outputs))
        return len(self.heads) - 1

    def forward(self, x: Tensor, head: int = 0) -> Tensor:
        return self.heads[head](self.body(x))


class MLP(MultiHead):
    """A fully connected network. `sizes` runs from the input, which it flattens, to each head's output.

    Weights start from N(0, gain^2 / inputs). The default is He's, which suits ReLU.

    >>> import torch
    >>> MLP([784, 256, 256, 2], heads=5)(torch.zeros(8, 784), head=3).shape
    torch.Size([8, 2])
    """

    def __init__(
        self,
        sizes: Sequence[int],
        heads: int = 1,
        activation: Callable[[], nn.Module] = nn.ReLU,
        dropout: float = 0.0,
        gain: float = 2**0.5,
    ) -> None:
        if len(sizes) < 2:
            raise ValueError(f"sizes needs at least an input and an output size, not {list(sizes)}.")
        for size in sizes:
            check_count("each layer size", size)
        check_number("dropout", dropout, zero=True, below=1)
        check_number("gain", gain)
        layers: list[nn.Module] = []
        for inputs, outputs in itertools.pairwise(sizes[:-1]):
            layers += [nn.Linear(inputs, outputs), activation(), *([nn.Dropout(dropout)] if dropout else [])]
        super().__init__(nn.Sequential(*layers), sizes[-2], sizes[-1], heads)
        self.sizes, self.dropout, self.is_plain = ([int(size) for size in sizes], dropout, activation is nn.ReLU)
        self.gain = gain
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                nn.init.normal_(layer.weight, std=self.gain / layer.in_features**0.5)

    def forward(self, x: Tensor, head: int = 0) -> Tensor:
        return super().forward(x if x.dim() == 2 else x.reshape(len(x), -1), head)
