"""Continual learning methods. Each is `init`, `update` and `predictor` over explicit state."""
