"""An optimizer divided among ranks, against the same rule in one process. Under mpirun, this is the rank."""

import os

import numpy as np
import pytest
from numpy.testing import assert_equal

import fastdist as fd
from fastdist import nn
from tests.support.launch import launch

OPTIMIZERS = [
    lambda parameters: nn.SGD(parameters, 0.1),
    lambda parameters: nn.SGD(parameters, 0.1, momentum=0.9, weight_decay=0.1),
    lambda parameters: nn.AdamW(parameters, 0.1),
    lambda parameters: nn.Adagrad(parameters, 0.1, initial_accumulator_value=2),
]


def check(create, shapes, dtype):
    strategy, comm, rng = fd.MultiWorkerMirroredStrategy(), fd.world(), np.random.default_rng(0)
    starts = [rng.normal(size=shape).astype(dtype) for shape in shapes]
    alone = [fd.Variable(start) for start in starts]
    with strategy.scope():
        divided = [fd.Variable(start) for start in starts]
        optimizer = create(divided)
    reference = create(alone)
    optimizer._shard(comm)
    assert (optimizer._shards is None) == (os.environ["FASTDIST_SHARED_MEMORY"] == "0")

    first_state = reference.state_dict()
    for step in range(4):
        if step == 2:
            optimizer.load_state_dict(first_state)
            reference.load_state_dict(first_state)
        # Whole numbers, whose sum is exact in any order. The last rank leaves its gradients untouched.
        gradients = [rng.integers(-9, 9, (comm.size - 1, *shape)).astype(dtype) for shape in shapes]
        if comm.rank < comm.size - 1:
            for variable, gradient in zip(divided, gradients, strict=True):
                variable.grad = gradient[comm.rank]
        strategy.run(optimizer.step)
        reference.apply_gradients([gradient.sum(0) for gradient in gradients])
        assert_equal([v.numpy() for v in divided], [v.numpy() for v in alone])
        assert_equal(optimizer.state_dict(), reference.state_dict())
        comm.barrier()  # before anyone loads


@pytest.mark.parametrize(("ranks", "shared_memory"), [(2, "1"), (3, "1"), (3, "0")])
def test_a_divided_step_gives_the_bits_of_a_whole_one(ranks, shared_memory):
    job = launch(ranks, "-m", __name__, env={"FASTDIST_SHARED_MEMORY": shared_memory})
    assert (job.returncode, job.stdout.count("checked")) == (0, ranks), job.stderr


if __name__ == "__main__":
    for create in OPTIMIZERS:
        check(create, [(), (37, 11), (5,), (130,)], np.float32)
        check(create, [(3,)], np.float64)  # some ranks get nothing
    print("checked")
