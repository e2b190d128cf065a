"""train.py's steps from Python: through `fd.fit`, or in a loop on the public API.

The network, the batches and the moving average are train.py's. The examples are scaled beforehand, as a
script's usually are.
"""

import argparse
import itertools
import json
import time
from pathlib import Path
from typing import Any

import fastdist as fd
from bench.probe import samples_per_second
from fastdist import nn
from fastdist._cli.networks import NETWORKS, build_network
from fastdist._data.loading import load_dataset


def with_fit(make: Any, x: Any, y: Any, options: argparse.Namespace) -> dict[str, float]:
    settings = {"epochs": 1, "max_steps": options.max_steps, "batch_size": options.batch_size}
    return fd.fit(make(), (x, y), **settings).history[0]


def with_a_loop(make: Any, x: Any, y: Any, options: argparse.Namespace) -> dict[str, float]:
    strategy, comm = fd.MultiWorkerMirroredStrategy(), fd.world()
    with strategy.scope():
        network = make()
        optimizer, average = nn.Adam(network.parameters()), fd.ExponentialMovingAverage(0.99)
    variables = network.variables()
    average.apply(variables)

    def step(x: Any, y: Any) -> Any:
        loss, dlogits = nn.softmax_cross_entropy(network(x, training=True), y)
        network.backward(dlogits, input_gradient=False)
        optimizer.step()
        return loss

    batches = list(
        itertools.islice(fd.ShardedSampler(len(x), options.batch_size, comm=comm), options.max_steps)
    )
    sizes, total = comm.all_reduce([[len(rows) for rows in batches]])[0], 0.0
    ends = []
    for done, rows in enumerate(batches):
        (loss,) = strategy.local_results(strategy.run(step, (x[rows], y[rows])))
        average.apply(variables, num_updates=done)
        total += float(loss) * sizes[done]
        ends.append(time.perf_counter())
    return {
        "train_loss": total / sizes.sum(),
        "samples_per_second": samples_per_second(ends, options.batch_size),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, kind in {"--data": Path, "--out": Path, "--batch-size": int, "--max-steps": int}.items():
        parser.add_argument(flag, type=kind, required=flag != "--data")
    parser.add_argument("--model", choices=NETWORKS, required=True)
    parser.add_argument("--way", choices=["fit", "loop"], required=True)
    options = parser.parse_args()

    data = load_dataset(options.data, fd.world(), form=NETWORKS[options.model].takes)
    x, y = data.inputs.batch(data.train.examples, slice(None)), data.train.targets
    train = with_fit if options.way == "fit" else with_a_loop
    metrics = train(lambda: build_network(options.model, x.shape[1:], y.max() + 1), x, y, options)
    if fd.world().rank == 0:
        options.out.mkdir()
        (options.out / "metrics.jsonl").write_text(json.dumps(metrics) + "\n")


if __name__ == "__main__":
    main()
