"""Runs that are killed at random moments. As a program, it leaves them in a folder beside the unbroken run.

Each try is a forked child, which spares it the imports.
"""

import contextlib
import io
import json
import os
import random
import signal
import sys
import traceback
from pathlib import Path

import numpy as np

import fastdist as fd
from fastdist import nn

X = np.random.default_rng(0).normal(size=(30, 4)).astype(np.float32)
Y = X[:, :3].argmax(axis=1)
# The function in or soon after which a try dies; how often it may pass first; how many calls may follow.
PLACES = {
    "on_step": ("on_step", 5, 2),
    "on_epoch": ("on_epoch", 2, 3),
    "a save": ("save_checkpoint", 3, 300),
    "a save's rename": ("fsync", 6, 20),
    "the final measuring": ("finish", 1, 300),
    "the model's file": ("write_model", 1, 500),
    "anywhere": ("fit", 1, 30_000),
}


class Patience:
    """State of the user's own, on which the rate and the end of the run depend."""

    def __init__(self):
        self.losses = []

    def state_dict(self):
        return {"losses": self.losses}

    def load_state_dict(self, state):
        self.losses = state["losses"]


def layers():
    fd.set_seed(0)
    network = nn.Sequential(nn.Dense(4, 8), nn.BatchNorm(8), nn.ReLU(), nn.Dropout(0.2), nn.Dense(8, 3))
    optimizer = nn.Adam(network.parameters(), 0.05)

    def change():
        optimizer.learning_rate *= 0.7
        network.layers[0].trainable = not network.layers[0].trainable

    return {"network": network, "optimizer": optimizer, "schedule": "cosine"}, change


def module():
    import torch

    torch.manual_seed(0)
    hidden = torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.ReLU(), torch.nn.Dropout(0.2)
    network = torch.nn.Sequential(*hidden, torch.nn.Linear(8, 3))
    optimizer = torch.optim.AdamW(network.parameters(), 0.05)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    def change():
        network[1].train(not network[1].training)
        network[3].p /= 2

    return {"network": network, "optimizer": optimizer, "schedule": scheduler}, change


def train(make, out, checkpoint_every):
    (options, change), patience = make(), Patience()

    def on_step(progress):
        patience.losses.append(progress["loss"])
        patience.losses.sort()

    def on_epoch(metrics):
        change()
        metrics["median"] = patience.losses[len(patience.losses) // 2]
        return len(patience.losses) < 12

    options |= {"on_step": on_step, "on_epoch": on_epoch, "state": {"patience": patience}}
    options |= {"metrics": {"first": lambda outputs, y: outputs[0, y[0]]}, "validation": (X[:9], Y[:9])}
    options |= {"out": out, "resume": True, "checkpoint_every": checkpoint_every}
    fd.fit(data=(X, Y), epochs=5, batch_size=8, **options)


def die_after(function, passes, calls):
    """Kill this process at so many calls after the function's start, once it has passed so many times."""
    left = {"passes": passes + 1, "calls": calls + 1}

    def watch(frame, event, called):
        if event not in ("call", "c_call"):
            return
        name = frame.f_code.co_name if event == "call" else called.__name__
        left["passes"] -= left["passes"] > 0 and name == function
        left["calls"] -= left["passes"] == 0
        if left["calls"] == 0:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.setprofile(watch)


def was_killed(job, death=None):
    child = os.fork()
    if child == 0:
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                if death:
                    die_after(*death)
                train(*job)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL), status
    return status != 0


def main(kind, folder, runs):
    """Print how often each place killed a try."""
    make, chance, kills = (
        {"layers": layers, "module": module}[kind],
        random.Random(0),
        dict.fromkeys(PLACES, 0),
    )
    if kind == "module":
        import torch._dynamo  # noqa: F401  # which the first optimizer would import in every child

        import fastdist.torch._fit.adapter  # noqa: F401
    was_killed((make, folder / "unbroken", None))
    for run in range(runs):
        job = make, folder / f"killed-{run}", chance.choice([None, 1, 3])
        places = list(PLACES)
        for place in [*chance.sample(places[:4], 4), *chance.sample(places[4:6], 2)]:
            place = "anywhere" if run % 3 == 2 else place
            function, passes, calls = PLACES[place]
            kills[place] += was_killed(job, (function, chance.randrange(passes), chance.randrange(calls)))
        assert not was_killed(job)
    print(json.dumps(kills))


if __name__ == "__main__":
    sys.modules["matplotlib"] = None
    main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))
