"""The ranks change the speed, and not one bit of the result."""

import hashlib
import itertools
import json

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastdist as fd
from fastdist import nn
from fastdist._comm import tree
from tests.cli.commands import metrics_in
from tests.comm.hosts import two_hosts
from tests.comm.transports import MESSAGES, TWO_HOSTS
from tests.fit import same_bits
from tests.support.devices import instruction_set
from tests.support.launch import launch

ALL = list(map("-".join, itertools.product(same_bits.SHAPES, ("float32", "float64"), ("256", "37", "3"))))
QUICK = ["mlp-float32-256", "cnn-float32-37", "cnn1d-float64-3", "resnet-float32-3", "clipped-float32-256"]
QUICK += ["own-float64-37"]
SUMS = ["moments", "backward", "bias", "subtrees", "factors"]


def arguments(folder, jobs):
    return "-m", same_bits.__name__, folder, json.dumps(jobs)


def run(ranks, folder, jobs, **options):
    done = launch(ranks, *arguments(folder, jobs), timeout=900, **options)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout + done.stderr


def jobs_of(names, tag, **more):
    return [{"name": name, "out": f"{name}-{tag}", **more} for name in names]


def outcome(folder):
    metrics = [{**line, "samples_per_second": None} for line in metrics_in(folder)]
    return hashlib.sha256((folder / "model.safetensors").read_bytes()).hexdigest(), metrics


def assert_same(folder, names, tag):
    assert [n for n in names if outcome(folder / f"{n}-{tag}") != outcome(folder / f"{n}-alone")] == []


@pytest.fixture(scope="module")
def quick(tmp_path_factory):
    folder, names = tmp_path_factory.mktemp("quick"), [*QUICK, "loop"]
    mutants = [{"name": QUICK[-1], "out": of, "reverse": of} for of in SUMS]
    run(None, folder, jobs_of(names, "alone"), env={"FASTDIST_NUM_THREADS": "2"})
    run(3, folder, jobs_of(names, "3") + jobs_of(QUICK, "resumed", max_steps=2) + mutants)
    run(2, folder, jobs_of(names, "messages") + jobs_of(QUICK, "resumed", max_steps=4), env=MESSAGES)
    run(5, folder, jobs_of(names, "hosts") + jobs_of(QUICK, "resumed"), env=TWO_HOSTS)
    return folder


@pytest.mark.parametrize("tag", ["3", "messages", "hosts", "resumed"])
def test_fit_gives_the_same_file_and_metrics(quick, tag):
    assert_same(quick, QUICK, tag)


@pytest.mark.parametrize("of", SUMS)
def test_another_order_of_any_one_sum_would_show(quick, of):
    reference = quick / f"{QUICK[-1]}-alone"
    assert outcome(quick / of)[0] != outcome(reference)[0]
    assert_allclose(*(metrics_in(f)[-1]["train_loss"] for f in (quick / of, reference)), rtol=1e-9)


@pytest.mark.parametrize("replicas", [1, 3])
def test_a_loss_is_summed_in_the_order_of_the_batch(replicas):
    rng, strategy = np.random.default_rng(0), fd.MirroredStrategy(["cpu"] * replicas, reproducible=True)
    losses = rng.normal(size=100) * 10.0 ** rng.integers(0, 9, 100)
    expected, backwards = (np.add.accumulate(terms)[-1] for terms in (losses, losses[::-1]))
    (batch,) = strategy.distribute_dataset([losses])
    found = strategy.run(lambda part: nn.reduce_losses(part, reduction="sum")[0], (batch,))
    assert set(strategy.local_results(found)) == {expected} != {backwards}


def test_the_digest_follows_the_weights(quick):
    digests = [line["weights"] for name in QUICK for line in metrics_in(quick / f"{name}-alone")]
    assert len(set(digests)) == len(digests)


def test_a_hand_written_loop_gives_the_same_bits(quick):
    found = {(quick / f"loop-{tag}").read_bytes() for tag in ("alone", "3", "messages", "hosts")}
    found.add(same_bits.hand_written_loop(fd.MirroredStrategy(["cpu"] * 3, reproducible=True)))
    assert len(found) == 1


@pytest.mark.parametrize("examples", [3, 37, 300])
def test_reproducible_gradients_are_the_plain_ones(examples):
    x = np.random.default_rng(0).normal(size=(examples, 6, 6, 1))

    def gradients(strategy):
        fd.set_seed(0)
        with strategy.scope():
            network = same_bits.own_network("float64")

        def step(x):
            network.backward(np.sin(network(x)))
            return [parameter.grad for parameter in network.parameters()]

        (batch,) = strategy.distribute_dataset([x])
        return strategy.reduce("sum", strategy.run(step, (batch,)))

    expected = gradients(fd.OneDeviceStrategy())
    for pair in zip(gradients(fd.MirroredStrategy(["cpu"] * 5, reproducible=True)), expected, strict=True):
        assert_allclose(*pair, 1e-9, 1e-9)


@pytest.mark.parametrize("examples", [0, 1, 3, 13, 32, 37, 4096])
def test_any_split_gives_the_sum_of_a_balanced_tree(examples):
    count = tree.count_grains(examples)
    level = terms = np.random.default_rng(0).normal(size=(count, 50)).astype(np.float32)
    while len(level) > 1:
        level = [sum(level[i : i + 2]) for i in range(0, len(level), 2)]
    for members in range(1, 40):
        parts = [tree.grains_of(examples, member, members) for member in range(members)]
        assert [i for part in parts for i in range(part.rows.start, part.rows.stop)] == list(range(examples))
        nodes = [np.array(part.cut(part.rows.stop - part.rows.start)[0], int) for part in parts]
        roots = [tree.roots(np.column_stack([own, terms[own // 2]]).astype(np.float32)) for own in nodes]
        assert tree.total(np.concatenate(roots[::-1])).tolist() == (sum(level) + np.zeros(50)).tolist()


MIXED = """
import hashlib, os
os.environ["FASTDIST_ISA"] = ("baseline", "")[int(os.environ["PMI_RANK"])]
import fastdist as fd
from tests.fit.same_bits import hand_written_loop
fd.moments([[1.0]])
print(hashlib.sha256(hand_written_loop(fd.MultiWorkerMirroredStrategy(reproducible=True))).hexdigest())
"""


def test_all_ranks_round_as_one_without_fused_multiply_add():
    job = launch(2, "-c", MIXED)
    with instruction_set("baseline"):
        expected = same_bits.hand_written_loop(fd.MirroredStrategy(["cpu"], reproducible=True))
    assert job.stdout.count(hashlib.sha256(expected).hexdigest()) == 2, job.stderr


def test_another_split_is_refused():
    strategy = fd.MirroredStrategy(["cpu"] * 3, reproducible=True)
    with strategy.scope():
        layer = nn.Dense(1, 1)
    parts = fd.PerReplica([np.ones((n, 1)) for n in (86, 85, 85)])
    with pytest.raises(ValueError, match=r"\[86, 85, 85\] examples.*\[88, 88, 80\].*ShardedSampler"):
        strategy.run(layer, (parts,))
    with pytest.raises(ValueError, match="sharded is True"):
        strategy.distribute_dataset([], sharded=True)


def test_terms_must_have_an_axis_of_examples():
    with pytest.raises(ValueError, match=r"terms has shape \(2,\), but must be \(examples, \.\.\., 2\)"):
        nn.add_gradient(fd.Variable([1.0, 2.0]), np.ones(2))


@pytest.fixture(scope="module")
def full(tmp_path_factory):
    folder = tmp_path_factory.mktemp("full")
    run(None, folder, jobs_of(ALL, "alone"), env={"FASTDIST_NUM_THREADS": "1"})
    return folder


LAUNCHES = {str(ranks): (ranks, {}) for ranks in (1, 2, 3, 4, 5, 7)}
LAUNCHES |= {"threads": (2, {"env": {"FASTDIST_NUM_THREADS": "2"}}), "messages": (3, {"env": MESSAGES})}
LAUNCHES |= {"openmpi": (3, {"mpi": "openmpi"}), "openmpi-messages": (4, {"mpi": "openmpi", "env": MESSAGES})}


@pytest.mark.slow
@pytest.mark.parametrize("tag", LAUNCHES)
def test_every_model_dtype_and_batch(full, tag):
    ranks, options = LAUNCHES[tag]
    run(ranks, full, jobs_of(ALL, tag), **options)
    assert_same(full, ALL, tag)


@pytest.mark.slow
def test_every_one_resumed(full):
    for ranks, steps in ((1, 2), (7, 4), (3, None)):
        run(ranks, full, jobs_of(ALL, "resumed", max_steps=steps))
    assert_same(full, ALL, "resumed")


@pytest.mark.slow
@pytest.mark.parametrize("mpi", ["mpich", "openmpi"])
def test_every_one_across_two_hosts(full, mpi):
    with two_hosts() as hosts:
        job = hosts.start(mpi, *arguments(full, jobs_of(ALL, f"hosts-{mpi}")), env={})
        output = job.communicate(timeout=900)[0]
    assert job.returncode == 0, output
    assert_same(full, ALL, f"hosts-{mpi}")
