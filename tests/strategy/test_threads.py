"""The threads behind several replicas on one rank."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fastdist as fd
from tests.support.launch import launch

FORKS = """
import os, threading
import fastdist as fd

strategy = fd.MirroredStrategy(["cpu", "cpu"])

def total():
    return int(fd.get_replica_context().all_reduce(1))

def in_a_child(function):
    if (pid := os.fork()) == 0:
        try:
            print(function(), flush=True)
        except fd.CollectiveError as error:
            print(error, flush=True)
        finally:
            os._exit(0)
    os.waitpid(pid, 0)

started, finish = threading.Event(), threading.Event()
busy = threading.Thread(target=strategy.run, args=(lambda: (started.set(), finish.wait()),))
busy.start()
started.wait()
in_a_child(lambda: strategy.run(total))
finish.set()
strategy.run(lambda: fd.get_replica_context().rank or in_a_child(total))
print(strategy.run(total))
"""

INTERRUPTED = """
import os, signal, threading
import fastdist as fd

def stuck():
    if fd.get_replica_context().rank == 0:
        os.kill(os.getpid(), signal.SIGINT)
        threading.Event().wait()

signal.signal(signal.SIGINT, signal.default_int_handler)
strategy = fd.MirroredStrategy(["cpu", "cpu"])
try:
    strategy.run(stuck)
except KeyboardInterrupt:
    print(strategy.run(lambda: int(fd.get_replica_context().all_reduce(1))))
"""


@pytest.fixture
def strategy():
    return fd.MirroredStrategy(["cpu", "cpu"])


@pytest.fixture
def release(monkeypatch):
    """An event that is set after the test, for a replica to be stuck on until a short deadline passes."""
    monkeypatch.setenv("FASTDIST_TIMEOUT", "0.05")
    event = threading.Event()
    yield event
    event.set()


def rank():
    return fd.get_replica_context().rank


def total(n):
    return int(fd.get_replica_context().all_reduce(n))


def test_replicas_run_at_once_on_threads_that_last_as_long_as_the_strategy():
    strategy, barrier = fd.MirroredStrategy(["cpu"] * 3), threading.Barrier(3, timeout=30)

    def thread():
        barrier.wait()
        return threading.current_thread()

    threads = strategy.local_results(strategy.run(thread))
    with pytest.raises(ZeroDivisionError):
        strategy.run(lambda: total(1 // rank()))
    assert strategy.local_results(strategy.run(thread)) == threads
    del strategy
    gc.collect()
    for thread in threads:
        thread.join(30)
        assert not thread.is_alive()


def test_callers_on_several_threads_take_turns(strategy):
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda n: strategy.local_results(strategy.run(total, (n,))), range(20)))
    assert results == [(2 * n, 2 * n) for n in range(20)]


def test_a_scope_belongs_to_its_thread(strategy):
    with ThreadPoolExecutor(1) as pool, strategy.scope():
        assert pool.submit(fd.get_strategy).result().num_replicas_in_sync == 1


def test_replicas_inherit_errstate(strategy):
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        strategy.run(lambda: np.ones(1) / 0)


def test_a_failure_elsewhere_cannot_be_swallowed_but_runs_finally_blocks(strategy):
    seen = []

    def step():
        if rank() == 1:
            raise SystemExit(3)
        try:
            total(1)
        except Exception:
            seen.append("swallowed")
        finally:
            seen.append("cleaned up")

    with pytest.raises(SystemExit, match="replica 1"):
        strategy.run(step)
    assert seen == ["cleaned up"]


def test_a_stuck_replica_is_named_at_the_deadline(strategy, release):
    with pytest.raises(fd.CollectiveError, match="replica 0 has waited .* in all_reduce.* for replica 1"):
        strategy.run(lambda: release.wait() if rank() else total(1))
    assert strategy.local_results(strategy.run(rank)) == (0, 1)


def test_an_exception_outranks_the_deadline_of_a_stuck_replica(strategy, release):
    with pytest.raises(ZeroDivisionError):
        strategy.run(lambda: release.wait() if rank() else 1 / 0)


def test_a_run_nested_through_another_thread_is_an_error(strategy, release):
    with ThreadPoolExecutor(1) as pool, pytest.raises(fd.CollectiveError, match="another thread's run"):
        strategy.run(lambda: rank() or pool.submit(strategy.run, rank).result())


def test_replicas_that_write_different_variables_of_one_name_disagree(strategy):
    with strategy.scope():
        variables = [fd.Variable(0.0, aggregation="sum") for _ in range(2)]
        ema = fd.ExponentialMovingAverage(0.5)
    with pytest.raises(fd.CollectiveError, match="replica 1: assign .*on another object"):
        strategy.run(lambda: variables[rank()].assign(1))
    with pytest.raises(fd.CollectiveError, match="different variables"):
        strategy.run(lambda: ema.apply([variables[rank()]]))
    assert [v.numpy() for v in variables] == [0, 0] and ema.average(variables[0]) is None


def test_a_forked_child_runs_its_own_replicas_and_cannot_join_its_parents():
    job = launch(None, "-c", FORKS, timeout=60)
    child, replicas_child, parent = job.stdout.splitlines()
    assert child == parent == "PerReplica([2, 2])"
    assert "forked child" in replicas_child


def test_an_interrupt_ends_a_stuck_run_and_the_strategy_still_works():
    job = launch(None, "-c", INTERRUPTED, timeout=60)
    assert (job.returncode, job.stdout) == (0, "PerReplica([2, 2])\n"), job.stderr
