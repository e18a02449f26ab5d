"""Recording the tensor operations of a training step once, and running them again without Pyro or autograd."""
