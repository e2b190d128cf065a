"""The numerical operations: arrays in, arrays out."""
