"""Rewrites of a Model that make it smaller: quantising and pruning."""
