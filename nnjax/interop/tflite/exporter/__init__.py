"""From a Model to a file that gives its numbers on a device."""
