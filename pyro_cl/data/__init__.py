"""Data sets, and the streams of tasks that are cut from them."""

from . import datasets, streams

__all__ = ["datasets", "streams"]
