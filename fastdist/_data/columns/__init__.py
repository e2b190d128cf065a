"""The kinds of column. Each has one class, which recognises, encodes, stores and exports it."""
