"""A training run: its step, its folder, its progress and signals, and the model that it leaves."""
