"""train.py's steps in Keras, in one process, on JAX or on TensorFlow.

The first weights and the batches are train.py's, so the losses must agree. This side has less work: its
batches are assembled beforehand, nothing is evaluated or saved, and the first steps are not timed.
"""

import argparse
import itertools
import json
import os
import time
from pathlib import Path
from typing import Any

import numpy as np

import fastdist as fd
from bench.probe import UNTIMED_STEPS
from fastdist._cli.networks import NETWORKS, build_network
from fastdist._data.loading import load_dataset
from fastdist.nn._description import describe


def apply(layer: dict[str, Any], x: Any, weights: Any) -> Any:
    """Put the counterpart of a described layer after `x`, with the next of the `weights`."""
    from keras import initializers, layers

    def first() -> Any:
        return initializers.Constant(next(weights))

    kind = layer["layer"]
    if kind == "Sequential":
        for part in layer["layers"]:
            x = apply(part, x, weights)
        return x
    if kind == "Residual":
        y = apply(layer["body"], x, weights)
        return y + (apply(layer["shortcut"], x, weights) if layer["shortcut"] else x)
    if kind == "BatchNorm":
        starts = {"gamma_initializer": first(), "beta_initializer": first()}
        x = layers.BatchNormalization(momentum=layer["decay"], epsilon=layer["epsilon"], **starts)(x)
        return layers.ReLU()(x) if layer["activation"] else x
    if kind in ("Dense", "Conv2D"):
        starts = {"kernel_initializer": first(), "bias_initializer": first() if layer["bias"] else "zeros"}
        if kind == "Dense":
            return layers.Dense(layer["out_features"], use_bias=layer["bias"], **starts)(x)
        window = layer["kernel_size"], layer["stride"], layer["padding"]
        return layers.Conv2D(layer["out_channels"], *window, use_bias=layer["bias"], **starts)(x)
    if kind == "MaxPool2D":
        return layers.MaxPooling2D(layer["size"])(x)
    return getattr(layers, {"GlobalAveragePool": "GlobalAveragePooling2D"}.get(kind, kind))()(x)


def train(options: argparse.Namespace) -> dict[str, float]:
    import keras

    data = load_dataset(options.data, fd.Communicator(None), form=NETWORKS[options.model].takes)
    network = describe(build_network(options.model, data.inputs.shape, *data.targets.output_shape))
    with np.load(options.weights) as weights:
        inputs = keras.Input(data.inputs.shape)
        model = keras.Model(inputs, apply(network, inputs, iter(weights.values())))
    optimizer = keras.optimizers.Adam(1e-3, epsilon=1e-8, use_ema=True)
    optimizer.finalize_variable_values = lambda _: None  # or each fit would end by taking the average
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))

    sampler = fd.ShardedSampler(len(data.train), options.batch_size, comm=None)
    batches = [
        rows for rows in itertools.islice(sampler, options.max_steps) if len(rows) == options.batch_size
    ]
    total, marks = 0.0, []
    clock = keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: marks.append(time.perf_counter()))
    clock.on_epoch_end = clock.on_epoch_begin
    for rows in map(np.concatenate, (batches[:UNTIMED_STEPS], batches[UNTIMED_STEPS:])):
        x, y = data.inputs.batch(data.train.examples, rows), data.train.targets[rows]
        history = model.fit(x, y, options.batch_size, shuffle=False, verbose=0, callbacks=[clock]).history
        total += history["loss"][0] * len(rows)
    return {
        "train_loss": total / sum(map(len, batches)),
        "samples_per_second": len(rows) / (marks[-1] - marks[-2]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag in ("--data", "--weights", "--out"):
        parser.add_argument(flag, type=Path, required=flag != "--data")
    for flag in ("--batch-size", "--max-steps"):
        parser.add_argument(flag, type=int, required=True)
    parser.add_argument("--model", choices=["mlp", "cnn", "resnet"], required=True)
    parser.add_argument("--backend", choices=["jax", "tensorflow"], required=True)
    options = parser.parse_args()
    os.environ["KERAS_BACKEND"] = options.backend
    for name in ("JAX_CPU_ENABLE_ASYNC_DISPATCH", "TF_NUM_INTEROP_THREADS"):  # they suit only single kernels
        os.environ.pop(name, None)
    options.out.mkdir(exist_ok=True)
    (options.out / "metrics.jsonl").write_text(json.dumps(train(options)) + "\n")


if __name__ == "__main__":
    main()
