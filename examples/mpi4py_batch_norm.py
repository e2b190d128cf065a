"""Add synchronized batch norm to an mpi4py program, by passing your communicator as `comm`.

mpirun -n 3 python examples/mpi4py_batch_norm.py
"""

import numpy as np
from mpi4py import MPI

import fastdist as fd

comm = MPI.COMM_WORLD

# Every rank makes the same batch and keeps its rows. The shares need not be equal, and may be empty.
batch = np.random.default_rng(0).normal(5.0, 2.0, size=(100, 4))
x = np.array_split(batch, comm.size)[comm.rank]

# The target is the standardised batch, times 3 and less 1. So gamma should learn 3, and beta -1.
target = 3.0 * (x - batch.mean(axis=0)) / batch.std(axis=0) - 1.0

gamma, beta = np.ones(4), np.zeros(4)
for _ in range(20):
    y, saved = fd.batch_norm_forward(x, gamma, beta, comm=comm)  # uses the moments of all ranks' rows
    dy = (y - target) / saved.count  # the loss is half the squared error, averaged over the whole batch
    gradients = fd.batch_norm_backward(dy, saved)  # gradients.dx goes on to the layer before

    # dgamma and dbeta are this rank's share: add them up as you do every other gradient.
    gamma -= 0.5 * comm.allreduce(gradients.dgamma)
    beta -= 0.5 * comm.allreduce(gradients.dbeta)

if comm.rank == 0:
    print(f"{saved.count} rows on {comm.size} ranks: gamma {gamma.round(3)}, beta {beta.round(3)}")
