"""An optimizer divided among ranks, against the same rule in one process. Under mpirun, this is the rank."""

import functools

import numpy as np
import pytest
from numpy.testing import assert_equal

import fastdist as fd
from fastdist import nn
from fastdist._comm.sums import Sums
from fastdist._strategy.storage import storage_of
from fastdist.nn._optimizer import trainers_step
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
    average, whole_average = fd.ExponentialMovingAverage(0.75), fd.ExponentialMovingAverage(0.75)
    with strategy.scope():
        shared = [fd.Variable(start) for start in starts]
        optimizer = create(shared)
    reference = create(alone)
    average.apply(shared)
    whole_average.apply(alone)
    averages = {variable: storage_of(average.average(variable)) for variable in shared}
    update = trainers_step(optimizer, averages, Sums(comm))
    assert not averages and optimizer._state.updates[0]._sums is not None

    first_state = reference.state_dict()
    for step in range(4):
        if step == 2:
            optimizer.load_state_dict(first_state)
            reference.load_state_dict(first_state)
            assert_equal(optimizer.state_dict(), first_state)
        # The last rank leaves its gradients untouched. On four ranks, the order of the additions shows.
        gradients = [rng.normal(size=(comm.size - 1, *shape)).astype(dtype) for shape in shapes]
        if comm.rank < comm.size - 1:
            for variable, gradient in zip(shared, gradients, strict=True):
                variable.grad = gradient[comm.rank]
        strategy.run(update, (1.0, 0.25))
        reference.apply_gradients([functools.reduce(np.add, terms) for terms in gradients])
        whole_average.apply(alone)
        assert_equal(average.state_dict(), whole_average.state_dict())
        assert_equal([v.numpy() for v in shared], [v.numpy() for v in alone])
        assert_equal(optimizer.state_dict(), reference.state_dict())


@pytest.mark.parametrize(("ranks", "shared_memory"), [(2, "1"), (4, "1"), (3, "0")])
def test_a_divided_step_gives_the_bits_of_a_whole_one(ranks, shared_memory):
    job = launch(ranks, "-m", __name__, env={"FASTDIST_SHARED_MEMORY": shared_memory})
    assert (job.returncode, job.stdout.count("checked")) == (0, ranks), job.stderr


if __name__ == "__main__":
    for create in OPTIMIZERS:
        check(create, [(), (37, 11), (5,), (130,)], np.float32)
        check(create, [(3,)], np.float64)  # some ranks get nothing
    print("checked")
