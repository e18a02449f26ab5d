"""Guides, the families that they apply to a model's sites, and the scales that those use."""
