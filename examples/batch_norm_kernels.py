"""Use the kernels alone: batch norm, its gradients, moving statistics and inference. No MPI is needed.

python examples/batch_norm_kernels.py
"""

import numpy as np

import fastdist as fd

CHANNELS = 16

rng = np.random.default_rng(0)
gamma = np.ones(CHANNELS, np.float32)
beta = np.zeros(CHANNELS, np.float32)
moving_mean = np.zeros(CHANNELS)
moving_variance = np.ones(CHANNELS)

for step in range(1, 11):
    x = rng.normal(5, 2, (8, CHANNELS, 14, 14)).astype(np.float32)
    skip = np.zeros_like(x)  # in a residual network, this is the block's input

    # One call computes relu(gamma * (x - mean) / deviation + beta + skip), with no array in between.
    y, saved = fd.batch_norm_forward(x, gamma, beta, channel_axis=1, activation="relu", residual=skip)

    # The loss is half the squared distance of y from 1, averaged over each channel's values.
    dy = (y - 1) / saved.count
    gradients = fd.batch_norm_backward(dy, saved)

    # `saved` refers to x, gamma and beta, so change them only after the backward pass.
    gamma -= 0.5 * gradients.dgamma
    beta -= 0.5 * gradients.dbeta

    # With `step`, the averages owe nothing to the values that they started from.
    fd.assign_moving_average(moving_mean, saved.mean, decay=0.9, step=step)
    fd.assign_moving_average(moving_variance, saved.variance, decay=0.9, step=step)

# Inference normalises with the moving statistics. `out=x` writes the result over the input.
fd.batch_norm_inference(x, moving_mean, moving_variance, gamma, beta, channel_axis=1, out=x)
print(f"moving mean {moving_mean.mean():.1f}, moving variance {moving_variance.mean():.1f}")
