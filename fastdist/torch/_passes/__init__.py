"""Forward and backward passes of a user's own module over a global batch, with a plain loop's result.

`runner.py` is the way in. docs/architecture.md, under "Running a module", describes the whole.
"""
