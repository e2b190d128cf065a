"""Torch's process groups as fastdist groups, and collectives on tensors."""
