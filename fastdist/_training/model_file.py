"""A trained model with all that is needed to use it: architecture, input scaling and class labels."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdist._checkpoint import container
from fastdist._data.examples import Scaling


@dataclass(frozen=True)
class ModelFile:
    name: str
    dtype: str
    example_shape: tuple[int, ...]
    scaling: Scaling
    classes: NDArray[Any]
    weights: container.Arrays

    def save(self, path: Path) -> None:
        # Latin-1 gives every byte a character of its own.
        labels = [c.decode("latin-1") if isinstance(c, bytes) else c for c in self.classes.tolist()]
        fields = {
            "architecture": {"name": self.name, "dtype": self.dtype, "example_shape": self.example_shape},
            "scaling": asdict(self.scaling),
            "classes": {"labels": labels, "dtype": self.classes.dtype.str},
        }
        container.write(path, container.MODEL, self.weights, fields)

    @classmethod
    def load(cls, path: Path) -> "ModelFile":
        weights, fields = container.parse(container.read(path, container.MODEL), path)
        architecture, labels = fields["architecture"], fields["classes"]["labels"]
        label_dtype = np.dtype(fields["classes"]["dtype"])
        if label_dtype.kind == "S":
            labels = [label.encode("latin-1") for label in labels]
        return cls(
            name=architecture["name"],
            dtype=architecture["dtype"],
            example_shape=tuple(architecture["example_shape"]),
            scaling=Scaling(**fields["scaling"]),
            classes=np.array(labels, label_dtype),
            weights=weights,
        )
