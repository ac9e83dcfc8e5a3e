"""Pallas kernels for NVIDIA Hopper cards, and the choice of when they run."""
