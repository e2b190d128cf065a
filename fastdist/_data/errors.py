"""The error of this package."""

from fastdist._util.wording import EscapedError


class DataError(EscapedError, ValueError):
    """A data file cannot be used as it is."""
