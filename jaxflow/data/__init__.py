"""Datasets: the chainable face, its stages, and the ways of reading them."""
