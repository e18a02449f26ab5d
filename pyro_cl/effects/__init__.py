"""Effect handlers that find a Pyro model's sites, replace their priors and supply their values."""
