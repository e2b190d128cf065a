"""The former name of `adapter_of`, until its last users have moved."""

from fastdist._training.adapters import adapter_of

framework_of = adapter_of
