"""Rewriting a causal model into one that takes a step at a time, with explicit state."""
