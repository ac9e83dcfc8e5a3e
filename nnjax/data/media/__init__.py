"""Decoding sound and pictures, and keeping what was decoded."""
