"""How reading the command line ends early, on all ranks at once."""

from fastdist._training.errors import CommandError


class UsageError(CommandError):
    """The command line is wrong."""


class HelpRequested(Exception):
    """Carries the text of --help."""
