"""What to measure, and for how long."""

from dataclasses import dataclass, field

PEERS = ("torch", "torch.compile", "tensorflow", "jax", "keras", "numpy")


@dataclass(frozen=True)
class Options:
    """The command line. An empty list leaves the choice to each section."""

    quick: bool = False
    device: str = "cpu"
    peers: list[str] = field(default_factory=lambda: list(PEERS))  # asked for, and installed
    sections: list[str] = field(default_factory=list)
    threads: list[int] = field(default_factory=lambda: [1, 2])
    ranks: list[int] = field(default_factory=list)
    shapes: list[list[int]] = field(default_factory=list)  # each is N, C, then any further axes
    layouts: list[str] = field(default_factory=lambda: ["first", "last"])
    models: list[str] = field(default_factory=lambda: ["mlp", "cnn", "resnet"])
    networks: list[str] = field(default_factory=list)
    data: str | None = None
    tables: str | None = None
    targets: list[str] = field(default_factory=list)  # each is NAME=COLUMN, as are the dates
    dates: list[str] = field(default_factory=list)
    rounds: int | None = None

    def wants(self, section: str) -> bool:
        return not self.sections or section in self.sections

    def rounds_or(self, usual: int, quick: int = 2) -> int:
        return self.rounds or (quick if self.quick else usual)

    @property
    def turn_seconds(self) -> float:
        """How long one contender is timed before the next has its turn."""
        return 0.001 if self.quick else 0.01
