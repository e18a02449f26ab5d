"""The evidence lower bound, with a closed-form KL or a bound on it."""
