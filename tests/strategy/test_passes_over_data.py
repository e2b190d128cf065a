"""A second pass over a sampler or a data set, and what a batch may hold."""

import itertools

import numpy as np
import pytest

import fastdist as fd


def epoch(number):
    sampler = fd.ShardedSampler(12, 4, comm=None)
    sampler.set_epoch(number)
    return np.array(list(sampler)).tolist()


def test_each_pass_over_a_sampler_is_the_next_epoch():
    sampler = fd.ShardedSampler(12, 4, comm=None)
    assert [np.array(list(sampler)).tolist() for _ in range(2)] == [epoch(0), epoch(1)]
    assert [next(iter(sampler)).tolist() for _ in range(2)] == [epoch(2)[0], epoch(3)[0]]


def test_a_chosen_epoch_outlasts_a_look_and_is_followed_by_the_whole_next_one():
    sampler = fd.ShardedSampler(12, 4, comm=None)
    sampler.set_epoch(5, start=1)
    next(iter(sampler))
    assert np.array(list(itertools.islice(sampler, 2))).tolist() == epoch(5)[1:]
    assert (len(sampler), np.array(list(sampler)).tolist()) == (3, epoch(6))


def test_a_spent_iterator():
    strategy, batches = fd.OneDeviceStrategy(), iter([np.arange(4)])
    once, again = strategy.distribute_dataset(batches), strategy.distribute_dataset([np.arange(4)])
    assert [len(list(dataset)) for dataset in (once, again, again)] == [1, 1, 1]
    for dataset in (once, strategy.distribute_dataset(batches)):
        with pytest.raises(ValueError, match="used up"):
            list(dataset)


@pytest.mark.parametrize("distributed", [False, True])
def test_run_steps_goes_on_where_it_stopped(distributed):
    strategy, batches, seen = fd.OneDeviceStrategy(), [np.array([n]) for n in range(4)], []
    data = strategy.distribute_dataset(batches) if distributed else batches
    for count in (1, 3, 2):
        strategy.run_steps(lambda batch: seen.extend(strategy.gather(batch)), data, count)
    assert seen == [0, 1, 2, 3, 0, 1]
    with pytest.raises(ValueError, match="ended after 2 steps"):
        strategy.run_steps(lambda batch: None, data, 3)


PICTURES = list(np.zeros((4, 4, 4)))


@pytest.mark.parametrize(
    "batch",
    [
        (PICTURES, [0, 1, 0, 1]),
        [PICTURES, [0, 1, 0, 1]],
        {"x": PICTURES[:3], "y": np.arange(3)},
        (PICTURES[:3], PICTURES[:3]),
        (PICTURES[:1], PICTURES[:1]),
        PICTURES,
    ],
)
def test_a_list_of_examples_is_not_cut_up(batch):
    with pytest.raises(ValueError, match="np.stack"):
        list(fd.MirroredStrategy(["cpu", "cpu"]).distribute_dataset([batch]))


def test_lists_that_can_only_be_fields_or_numbers_are_split_by_rows():
    strategy, x = fd.MirroredStrategy(["cpu", "cpu"]), np.arange(6.0).reshape(3, 2)
    for batch in ([x, np.arange(3)], ([x, x], [0, 1, 2]), (x.tolist(), np.arange(3))):
        (parts,) = strategy.distribute_dataset([batch])
        assert [part[1].tolist() for part in strategy.local_results(parts)] == [[0, 1], [2]]


MASKED = np.ma.array([[1.0], [1e20]], mask=[[False], [True]])


class Subclass(np.ma.MaskedArray):
    pass


class Wrapper:
    def __array__(self, dtype=None, copy=None):
        return MASKED


HIDDEN = {
    "itself": MASKED,
    "rows in a list": list(MASKED),
    "a subclass": MASKED.view(Subclass),
    "behind __array__": Wrapper(),
    "both": [Wrapper()],
    "the constant": [[1.0], [np.ma.masked]],
    "the constant alone": np.ma.masked,
}


@pytest.mark.parametrize("x", HIDDEN.values(), ids=HIDDEN)
def test_a_masked_array_is_refused_wherever_it_hides(x):
    strategy = fd.OneDeviceStrategy()
    for use in (fd.moments, fd.Variable, lambda x: list(strategy.distribute_dataset([{"x": x}]))):
        with pytest.raises(TypeError, match="masked array.*mask="):
            use(x)


@pytest.mark.parametrize("x", list(HIDDEN.values())[:-1], ids=list(HIDDEN)[:-1])
def test_so_is_one_in_the_data_of_fit_or_predict(x):
    model = fd.fit(fd.nn.Dense(1, 2), (np.eye(2, 1), [0, 1]), epochs=1)
    uses = [
        lambda: fd.fit(fd.nn.Dense(1, 2), (x, [0, 1]), epochs=1),
        lambda: fd.fit(fd.nn.Dense(1, 1), (np.ones((2, 1)), x), loss=fd.nn.mean_squared_error, epochs=1),
        lambda: model.predict(x),
    ]
    for use in uses:
        with pytest.raises((TypeError, ValueError), match="masked array"):
            use()
