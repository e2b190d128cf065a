"""What must hold under every strategy.

A scenario is a function of a strategy, named `check_*`, which every rank calls. It feeds NumPy arrays and
reads results on the host, so it runs on any device. One named `check_fault_*` may leave the strategy's
communicator unusable, so under a launcher it needs one of its own.
"""

from tests.strategy.scenarios import averages, datasets, misuse, statistics, synchronized, training, variables

SCENARIOS = {
    name.removeprefix("check_"): scenario
    for module in (variables, averages, statistics, synchronized, datasets, training, misuse)
    for name, scenario in vars(module).items()
    if name.startswith("check_")
}
LONG = ["moving_mean_in_every_mode"]
SHORT = [name for name in SCENARIOS if name not in LONG]
