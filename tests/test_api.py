"""The public surface is a promise: names and parameters may be added, but none may change or go."""

import inspect
import re
from pathlib import Path

import numpy as np
import pytest

import fastdist as fd
from fastdist import nn

REDUCTION = "weights=None, reduction='sum_over_batch_size'"
ADAM = "parameters, learning_rate=0.001, *, betas=(0.9, 0.999), epsilon=1e-08"
SIGNATURES = {
    "fd.world": "",
    "fd.Communicator": "mpi4py_comm, timeout=None",
    "comm.all_reduce": "array, op='sum', out=None",
    "comm.all_gather": "array",
    "comm.broadcast": "array, root=0",
    "comm.barrier": "",
    "comm.close": "",
    "comm.split": "color",
    "fd.moments": "x, *, channel_axis=-1, mask=None, comm=None",
    "fd.batch_norm_forward": "x, gamma=None, beta=None, *, channel_axis=-1, epsilon=1e-05, activation=None, "
    "residual=None, mask=None, mean=None, variance=None, comm=None, out=None",
    "fd.batch_norm_backward": "dy, saved, *, out=None",
    "fd.batch_norm_inference": "x, mean, variance, gamma=None, beta=None, *, channel_axis=-1, epsilon=1e-05, "
    "activation=None, residual=None, out=None",
    "fd.batch_norm_with_global_normalization": "x, mean, variance, beta, gamma, epsilon, "
    "scale_after_normalization",
    "fd.batch_normalize": "x, state, *, training, epsilon=1e-05, convnet=False, decay=0.9, "
    "scale_after_normalization=True, seed=None, return_saved=False",
    "fd.assign_moving_average": "variable, value, decay, zero_debias=True, *, step=None, comm=None",
    "fd.ExponentialMovingAverage": "decay, *, zero_debias=False",
    "ema.apply": "variables, num_updates=None",
    "ema.average": "variable_or_name",
    "ema.swapped": "",
    "fd.batch_sizes_for_worker": "global_batch_size, num_workers, num_replicas_per_worker, worker_index",
    "fd.ShardedSampler": "num_examples, global_batch_size, *, comm, shuffle=True, seed=0, drop_last=False, "
    "weights=None, reproducible=False",
    "sampler.set_epoch": "epoch, start=0",
    "fd.OneDeviceStrategy": "device='cpu'",
    "fd.MirroredStrategy": "devices, *, reproducible=False",
    "fd.CentralStorageStrategy": "devices, parameter_device='cpu'",
    "fd.MultiWorkerMirroredStrategy": "devices=None, comm='auto', *, reproducible=False",
    "fd.get_strategy": "",
    "fd.get_replica_context": "",
    "fd.PerReplica": "values",
    "strategy.scope": "",
    "strategy.run": "fn, args=(), kwargs=None",
    "strategy.local_results": "result",
    "strategy.reduce": "op, result, axis=None",
    "strategy.gather": "result",
    "strategy.update": "variable, fn, args=()",
    "strategy.run_steps": "step_fn, iterator, iterations",
    "strategy.distribute_dataset": "batches, *, sharded=False",
    "context.all_reduce": "array, op='sum', out=None",
    "context.all_gather": "array",
    "context.broadcast": "array, root=0",
    "context.barrier": "",
    "context.merge_call": "fn, args=()",
    "fd.Variable": "value, *, name=None, trainable=True, aggregation=None, synchronization='on_write'",
    "variable.numpy": "",
    **{f"variable.{name}": "x" for name in ("assign", "assign_add", "assign_sub")},
    "fd.save_checkpoint": "path, objects, *, comm=None",
    "fd.load_checkpoint": "path, objects=None, *, comm=None",
    "fd.set_num_threads": "n",
    "fd.get_num_threads": "",
    "fd.show_config": "*, load_mpi=False",
    "nn.add_gradient": "variable, terms",
    "nn.Dense": "in_features, out_features, *, bias=True, dtype='float32', seed=None",
    "nn.Conv2D": "in_channels, out_channels, kernel_size, *, stride=1, padding='same', bias=True, "
    "dtype='float32', seed=None",
    "nn.Conv1D": "in_channels, out_channels, kernel_size, *, stride=1, padding='same', bias=True, "
    "dtype='float32', seed=None",
    "nn.MaxPool1D": "size",
    "nn.MaxPool2D": "size",
    "nn.Dropout": "rate",
    "fd.set_seed": "seed",
    "fd.fit": "network, data, *, validation=None, collate=None, loss=softmax_cross_entropy, optimizer=None, "
    "epochs=10, max_steps=None, batch_size=256, schedule=None, transform=None, metrics=None, on_step=None, "
    "on_epoch=None, state=None, seed=0, out=None, "
    "resume=False, checkpoint_every=None, device='cpu', comm='auto', reproducible=True, weights=None",
    "fd.load_model": "path, network=None",
    "fd.load_data": "source, target=None, *, test=None, ignore=(), categories=(), numbers=(), dates=(), "
    "date_format=(), first_year=None, missing=(), groups=None, weights=None, features='rich', task=None, "
    "encoding='utf-8', header=None, separator=None, quoting=None, decimal=None, totals=None, sheet=None, "
    "image_size=None, form='any', dtype='float32', comm='auto'",
    "fd.Data": "",
    "fd.RunFolder": "path, *, resume=False, options=None, comm='auto'",
    "folder.load_data": "source, target=None, **options",
    "fd.run_program": "main, *, name, spelling=None",
    "fd.failing_together": "*kinds, comm='auto'",
    "fd.memory_per_rank": "comm='auto'",
    "model.write_predictions": "x, out, *, probabilities=False, keep=(), as_is=False, comm=None, "
    "**file_options",
    "model.report": "path, *, ignore=(), totals=None, as_is=False, comm=None, **file_options",
    "fd.Model": "",
    **{f"model.{name}": "x, *, as_is=False, **file_options" for name in ("predict", "predict_proba")},
    "model.evaluate": "x, y, *, as_is=False, **file_options",
    **{f"model.{name}": "path" for name in ("save", "export_onnx")},
    **{f"nn.{name}": "" for name in ("GlobalAveragePool", "Flatten", "ReLU", "Layer")},
    "nn.Sequential": "*layers",
    "nn.Residual": "body, shortcut=None",
    "nn.BatchNorm": "channels, *, channel_axis=-1, decay=0.9, epsilon=1e-05, scale=True, center=True, "
    "activation=None, synchronized=True, unbiased_variance=False, defer_updates=False, renorm=False, "
    "renorm_decay=0.99, renorm_clipping=None, dtype='float32'",
    "layer.__call__": "x, training=True",
    "layer.forward": "x, training",
    "layer.backward": "dy",
    "layer.parameters": "",
    "layer.variables": "",
    "layer.apply_updates": "",
    "nn.reduce_losses": f"losses, {REDUCTION}",
    "nn.softmax_cross_entropy": f"logits, labels, {REDUCTION}",
    "nn.mean_squared_error": f"predictions, targets, {REDUCTION}",
    "nn.SGD": "parameters, learning_rate, *, momentum=0.0, nesterov=False, weight_decay=0.0, "
    "max_grad_norm=None",
    "nn.Adam": f"{ADAM}, weight_decay=0.0, max_grad_norm=None",
    "nn.AdamW": f"{ADAM}, weight_decay=0.01, max_grad_norm=None",
    "nn.Adagrad": "parameters, learning_rate=0.01, *, epsilon=1e-10, initial_accumulator_value=0.0, "
    "weight_decay=0.0, max_grad_norm=None",
    "optimizer.step": "closure=None",
    "optimizer.apply_gradients": "gradients",
    **{f"{name}.state_dict": "" for name in ("ema", "layer", "optimizer")},
    **{f"{name}.load_state_dict": "state" for name in ("ema", "layer", "optimizer")},
}
OWNERS = {
    "fd": fd,
    "nn": nn,
    "comm": fd.world(),
    "ema": fd.ExponentialMovingAverage(0.5),
    "sampler": fd.ShardedSampler(1, 1, comm=None),
    "strategy": fd.OneDeviceStrategy(),
    "context": fd.get_replica_context(),
    "variable": fd.Variable(1.0),
    "layer": nn.Layer(),
    "model": fd.load_model(Path(__file__).parent / "released/format_1/model.safetensors"),
    "folder": fd.RunFolder("unopened"),
    "data": fd.load_data(None),
    "optimizer": nn.SGD([fd.Variable(1.0)], 1),
}
ATTRIBUTES = {
    "fd": {"nn", "CollectiveError", "CheckpointError", "RunError", "SettingError"},
    "comm": {"rank", "size"},
    "context": {"rank", "size"},
    "strategy": {"num_replicas_in_sync"},
    "variable": {"name", "trainable", "shape", "dtype", "value", "grad"},
    "model": {"network", "classes", "history"},
    "data": {"example_shape", "outputs", "classes", "is_table", "notes"},
    "folder": {"path", "settings"},
    "layer": {"trainable"},
    "optimizer": {"learning_rate", "weight_decay", "max_grad_norm", "momentum", "nesterov"},
    "ema": {"decay", "zero_debias"},
}


def public(item):
    return {name for name in dir(item) if not name.startswith("_")}


@pytest.mark.parametrize("name", SIGNATURES)
def test_signature(name):
    owner, member = name.split(".")
    parameters = inspect.signature(getattr(OWNERS[owner], member)).parameters.values()
    text = str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))
    assert re.sub(r"<function (\w+) at \w+>", r"\1", text) == f"({SIGNATURES[name]})"


@pytest.mark.parametrize("owner", OWNERS)
def test_nothing_else_is_public(owner):
    pinned = {name.split(".")[1] for name in SIGNATURES if name.startswith(f"{owner}.")} - {"__call__"}
    found = public(OWNERS[owner]) - {"torch"}  # which appears once something has imported it
    assert found == pinned | ATTRIBUTES.get(owner, set()) == set(getattr(OWNERS[owner], "__all__", found))


def test_results_are_frozen_records():
    x = np.ones((2, 2))
    saved = fd.batch_norm_forward(x)[1]
    for record, fields in [
        (fd.moments(x), {"mean", "variance", "count"}),
        (saved, {"mean", "variance", "count"}),
        (fd.batch_norm_backward(x, saved), {"dx", "dgamma", "dbeta", "dresidual", "dmean", "dvariance"}),
    ]:
        assert public(record) == fields
        with pytest.raises(AttributeError):
            setattr(record, min(fields), 0)
