"""A training run: its loop, its folder, its progress and its signals."""
