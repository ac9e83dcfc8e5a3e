"""A Flax module as layers: it is traced into terms, and rules make steps of those."""
