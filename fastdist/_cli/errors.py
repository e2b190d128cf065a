"""How reading the command line ends early, on all ranks at once."""

from fastdist._training.errors import SettingError


class UsageError(SettingError):
    """The command line is wrong."""


class HelpRequested(Exception):
    """Carries the text of --help."""
