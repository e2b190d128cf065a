"""The error of this package."""


class DataError(ValueError):
    """A data file cannot be used as it is."""
