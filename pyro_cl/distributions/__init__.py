"""Distributions over unconstrained latent values, and divergences between them."""
