"""Metrics over a whole data set: outputs are gathered from the devices, and measured in NumPy."""
