"""Small tables, and what was made of them."""

import numpy as np

import fastdist as fd
from fastdist import nn
from fastdist._data.data import dataset_of
from fastdist._data.readers.tables import read_table
from fastdist._data.reading import ReadOptions

ROWS = 100
NOISE = np.random.default_rng(0).normal(size=ROWS).round(2).tolist()
BASE = {"x": NOISE, "y": ["no", "yes"] * (ROWS // 2)}


def repeated(*values):
    """Unrelated to BASE's target."""
    return [values[place % len(values)] for place in np.random.default_rng(1).permutation(ROWS)]


def load(source, target="y", **options):
    return dataset_of(fd.load_data(source, target, **{"dtype": "float64", "features": "plain", **options}))


def kinds(data):
    return {column.name: getattr(column, "categories", "numbers") for column in data.inputs.columns}


def numbers(data, name):
    """Back in the file's units."""
    place, column = next((p, c) for p, c in enumerate(data.inputs.columns) if c.name == name)
    return data.train.examples.stored[:, place] * column.scale.deviation + column.scale.mean


def line(data, start):
    (found,) = (note for note in data.log() if note.startswith(start))
    return found


def cells_of(path, **options):
    table = read_table(path, "", ReadOptions(**options))
    return {column.name: column.cells().by_row().tolist() for column in table.columns}


def model_of(source, target="y", **options):
    data = fd.load_data(source, target, **options)
    network = nn.Dense(*data.example_shape, data.outputs, seed=0)
    return fd.fit(network, data, optimizer=nn.Adam(network.parameters(), 0.3))
