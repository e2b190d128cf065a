"""The error that checkpoints and model files raise."""

from fastdist._util.wording import EscapedError


class CheckpointError(EscapedError, RuntimeError):
    """A checkpoint could not be written, or is missing, damaged, too new or made for other objects.

    Examples
    --------
    >>> import fastdist as fd
    >>> try:
    ...     fd.load_checkpoint("absent.safetensors")
    ... except fd.CheckpointError as error:
    ...     print(error)
    cannot read absent.safetensors: No such file or directory
    """
