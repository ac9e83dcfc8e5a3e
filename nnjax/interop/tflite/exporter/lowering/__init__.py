"""From a Model to a `Program` that gives its numbers on one target."""
