"""From a Program to a Model of nnjax's own layers."""
