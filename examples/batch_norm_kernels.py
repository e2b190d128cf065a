"""The kernels alone: a fused batch norm, its gradients, moving statistics and inference. No MPI needed."""

import numpy as np

import fastdist as fd

rng = np.random.default_rng(0)
gamma, beta = np.ones(16, np.float32), np.zeros(16, np.float32)
moving_mean, moving_variance = np.zeros(16), np.ones(16)

for step in range(1, 11):
    x = rng.normal(5, 2, (8, 16, 14, 14)).astype(np.float32)  # channels first
    skip = np.zeros_like(x)

    # relu(gamma * (x - mean) / deviation + beta + skip), with no array in between.
    y, saved = fd.batch_norm_forward(x, gamma, beta, channel_axis=1, activation="relu", residual=skip)
    gradients = fd.batch_norm_backward((y - 1) / y[:, 0].size, saved)

    # The gradients are complete, so the inputs may change again.
    gamma -= 0.5 * gradients.dgamma
    beta -= 0.5 * gradients.dbeta
    fd.assign_moving_average(moving_mean, saved.mean, decay=0.9, step=step)
    fd.assign_moving_average(moving_variance, saved.variance, decay=0.9, step=step)

fd.batch_norm_inference(x, moving_mean, moving_variance, gamma, beta, channel_axis=1, out=x)
print(f"moving mean {moving_mean.mean():.1f}, moving variance {moving_variance.mean():.1f}")
