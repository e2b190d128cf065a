"""What `fd.fit` needs to train a PyTorch module."""
