"""Networks as Pyro models."""

from . import likelihoods

__all__ = ["likelihoods"]
