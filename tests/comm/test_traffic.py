"""What a training step sends between make-believe hosts. As a program, this is each rank."""

import collections
import json
import math
from unittest import mock

import numpy as np
import pytest

import fastdist as fd
from fastdist import nn
from fastdist._comm.transports.schedule import schedule
from fastdist._data.dataset import dataset_as_given
from fastdist._fit.learner import LayerLearner
from fastdist._fit.protocols import FitArguments
from fastdist._fit.settings import Settings
from tests.comm.transports import TWO_HOSTS
from tests.support.launch import launch

NORMS, CHANNELS, BATCH, TAPS = 2, 64, 64, 9 * 8 * 64
CONVOLUTION_BYTES, FACTOR_BYTES = 4 * TAPS, 4 * BATCH * (256 + 64)


class Counting:
    """An mpi4py communicator that has only what an exchange needs, and counts each peer's messages."""

    def __init__(self, comm, sent):
        self.Irecv, self._comm, self._sent = comm.Irecv, comm, sent

    def Isend(self, data, peer, tag):
        self._sent[peer] += [len(data)]
        return self._comm.Isend(data, peer, tag)


def count_a_step():
    network = nn.Sequential(
        *(nn.Conv2D(8, CHANNELS, 3, bias=False), nn.BatchNorm(CHANNELS), nn.Flatten()),
        *(nn.Dense(256, CHANNELS, bias=False), nn.BatchNorm(CHANNELS)),
    )
    comm, optimizer = fd.world(), nn.Adam(network.parameters())
    x = np.random.default_rng(0).standard_normal((BATCH, 2, 2, 8), np.float32)
    data = dataset_as_given((x, np.arange(BATCH)), None, True, comm)
    settings = Settings(1, None, BATCH, 0, None, None, None)
    call = FitArguments(network, optimizer, nn.softmax_cross_entropy, None, "cpu", True, settings, comm)
    learner = LayerLearner(call, data)
    for step in range(2):  # in which the ranks also compare their weights
        learner.step(np.arange(BATCH), step)
    messages, sent = getattr(comm._transport, "everyone", comm._transport), collections.defaultdict(list)
    for exchange in (messages._exchange, messages.background):
        exchange._comm = Counting(exchange._comm, sent)
    with mock.patch.multiple(messages, comm=None, reduce_over=None):  # no collective of MPI's
        learner.step(np.arange(BATCH), 2)
    learner.close()
    neighbours = () if messages is comm._transport else comm._transport._host.ranks
    away = [size for peer, sizes in sent.items() if peer not in neighbours for size in sizes]
    everywhere = [size for sizes in sent.values() for size in sizes]
    counts = comm.all_gather(np.array([[len(away), sum(away), len(everywhere), sum(everywhere)]]))
    if comm.rank == 0:
        print(json.dumps(counts.tolist()))


SLOW = [pytest.param(ranks, hosts, marks=pytest.mark.slow) for ranks in (16, 32) for hosts in (2, 4)]


@pytest.mark.parametrize(("ranks", "hosts"), [(4, 2), pytest.param(4, 4, marks=pytest.mark.slow), *SLOW])
def test_traffic_follows_the_cost_model(ranks, hosts):
    settings = {**TWO_HOSTS, "MPIR_CVAR_NUM_CLIQUES": str(hosts), "MPIR_CVAR_CLIQUES_BY_BLOCK": "1"}
    job = launch(ranks, "-m", __name__, env=settings, timeout=400)
    assert job.returncode == 0, job.stderr
    counts = np.array(json.loads(job.stdout))
    across, within = math.log2(hosts), math.log2(ranks // hosts)
    small = 2 * NORMS + 2 + (ranks > hosts)
    leaders = counts[:: ranks // hosts]
    assert counts[:, 0].sum() == leaders[:, 0].sum()  # only a host's first rank uses the network
    assert set(leaders[:, 0]) <= set(range(int((small + 1) * across), int((small + 2) * across) + 1))
    assert counts[:, 2].max() <= (small + 2) * across + small * within
    gradients = across * CONVOLUTION_BYTES + (1 - 1 / hosts) * FACTOR_BYTES
    of_small = NORMS * 40 * CHANNELS + 16 * BATCH + 200 * (small + 1)
    labels = 100 * ranks  # of the losses and the factors, which keep their ranks' order
    assert gradients < leaders[:, 1].min() <= leaders[:, 1].max() < gradients + across * (of_small + labels)
    assert counts[:, 3].max() < gradients + (across + within) * (of_small + labels)


@pytest.mark.parametrize("sizes", [[1], [5], [1, 1], [3, 3], [1, 4, 2], [2] * 5, [1] * 7, [3] * 12])
def test_a_schedule_gives_every_rank_every_value_in_one_order(sizes):
    job = [list(range(sum(sizes[:i]), sum(sizes[: i + 1]))) for i in range(len(sizes))]
    steps = {rank: schedule(rank, job) for host in job for rank in host}
    values, mail, sent = {rank: [rank] for rank in steps}, collections.defaultdict(list), set()
    for _ in range(100):
        for rank, pending in ((rank, pending) for rank, pending in steps.items() if pending):
            peer, sends, place = pending[0]
            if sends and rank not in sent:
                mail[rank, peer].append(values[rank])
                sent.add(rank)
            if place is not None:
                if not mail[peer, rank]:
                    continue
                own, got = values[rank], mail[peer, rank].pop(0)
                values[rank] = {"before": got + own, "after": own + got, "instead": got}[place]
            pending.pop(0)
            sent.discard(rank)
    assert not any(steps.values()) and not any(mail.values())
    assert all(value == list(range(sum(sizes))) for value in values.values())


if __name__ == "__main__":
    count_a_step()
