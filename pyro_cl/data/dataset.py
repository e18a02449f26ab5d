"""A data set before it is cut into tasks."""

from dataclasses import dataclass

from .examples import Examples

__all__ = ["Dataset"]


@dataclass(frozen=True, eq=False)
class Dataset:
    """Training and test examples.

    Attributes:
        classes: the label that each class number stands for, or `None` in regression.
        image_shape: (channels, height, width), if the inputs are images, flat or not.
    """

    name: str
    train: Examples
    test: Examples
    classes: tuple[int | str, ...] | None = None
    image_shape: tuple[int, int, int] | None = None
