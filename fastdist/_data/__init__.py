"""Readers, and the encoding of examples and targets."""
