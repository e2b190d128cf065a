"""Time fastdist beside its peers, print Markdown tables, and save the results as JSON and as a chart."""

import argparse
import dataclasses
import importlib
import importlib.util
import shutil
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from bench import adapter, averages, bandwidth, boosting, collectives, hosts, kernels, networks, training
from bench.markdown import render, render_targets
from bench.options import PEERS, Options
from bench.processes import ROOT, RunError, foreign_cpu_seconds, usable_cores
from bench.report import Report
from bench.timing import DisagreementError

# Each has SECTIONS, and run(options), which gives tables.
SUITES: dict[str, ModuleType] = {
    "kernels": kernels,
    "averages": averages,
    "collectives": collectives,
    "training": training,
    "boosting": boosting,
    "hosts": hosts,
    "torch": adapter,
    "networks": networks,
    "driver": bandwidth,
}
CHART_FORMATS = (".png", ".svg", ".pdf")


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def shape(text: str) -> list[int]:
    sizes = [positive(size) for size in text.replace("×", ",").replace("x", ",").split(",")]
    if not 2 <= len(sizes) <= 5:
        raise argparse.ArgumentTypeError(f"{text!r} must have 2 to 5 sizes, as in 32,64,56,56")
    return sizes


def named_column(text: str) -> str:
    if "=" not in text:
        raise argparse.ArgumentTypeError(f"{text!r} must be a table's name and a column, as in adult=income")
    return text


def make_parser() -> argparse.ArgumentParser:
    listing = "".join(f"\n  {name:12} {' '.join(suite.SECTIONS)}" for name, suite in SUITES.items())
    parser = argparse.ArgumentParser(
        "python -m bench",
        description=__doc__,
        epilog=f"suites and their sections:{listing}\n\nexample:\n"
        "  python -m bench kernels --sections float32 --shapes 32,256,14,14 --threads 1 --peers torch",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help="default: all")
    add("--quick", action="store_true", help="tiny inputs, to check that the benchmark works")
    add("--sections", nargs="+", metavar="NAME", help="only these parts of the suites")
    add("--peers", nargs="*", choices=PEERS, help="default: all, less torch.compile with --quick")
    add("--threads", nargs="+", type=positive, metavar="N", help="default: 1 2; with --quick, 1")
    add("--ranks", nargs="+", type=positive, metavar="N", help="default: those that the targets name")
    add("--shapes", nargs="+", type=shape, metavar="N,C,...", help="batch-norm shapes in place of the usual")
    add("--layouts", nargs="+", choices=["first", "last"], help="where the channels lie; default: both")
    add("--models", nargs="+", choices=["mlp", "cnn", "resnet"], help="for training; default: all")
    add(
        "--networks",
        nargs="+",
        choices=networks.NETWORKS,
        metavar="NAME",
        help="such as ResNet-18; default: all",
    )
    add("--data", metavar="PATH", help="Fashion-MNIST's IDX files; default: Debian's dataset-fashion-mnist")
    add(
        "--tables",
        metavar="FOLDER",
        help="for boosting: holds NAME_train.csv and NAME_test.csv, perhaps gzipped",
    )
    add("--targets", nargs="+", type=named_column, metavar="NAME=COLUMN", help="each table's target")
    add("--dates", nargs="+", type=named_column, metavar="NAME=COLUMN", help="the tables' columns of dates")
    add("--rounds", type=positive, metavar="N", help="turns for each contender")
    add("--device", choices=["cpu", "gpu"], help="gpu is for the kernels suite")
    add("--json", type=Path, metavar="PATH", help="default: a new file in bench/results")
    add("--chart", type=Path, metavar="PATH", help="a .png, .svg or .pdf; default: beside the JSON")
    add("--load", type=Path, metavar="JSON", help="print a saved run, and draw it with --chart")
    return parser


def is_installed(peer: str) -> bool:
    if peer == "torch.compile":
        return is_installed("torch") and shutil.which("g++") is not None
    return importlib.util.find_spec(peer) is not None


def choose_options(arguments: argparse.Namespace) -> tuple[Options, list[str]]:
    """Return the options, and the peers that were wanted but are not installed."""
    cores = len(usable_cores())
    if max(arguments.threads or [1]) > cores:
        raise ValueError(f"--threads {max(arguments.threads)} is more than the {cores} usable cores")
    if arguments.data is not None and not Path(arguments.data).exists():
        raise ValueError(f"--data {arguments.data} does not exist")
    wanted = arguments.peers
    if wanted is None:
        wanted = [peer for peer in PEERS if peer != "torch.compile" or not arguments.quick]
    given = {field.name: getattr(arguments, field.name) for field in dataclasses.fields(Options)}
    given["peers"] = [peer for peer in wanted if is_installed(peer)]
    given["threads"] = arguments.threads or ([1] if arguments.quick else [1, 2][:cores])
    options = Options(**{name: value for name, value in given.items() if value is not None})
    return options, [peer for peer in wanted if peer not in options.peers]


def choose_suites(names: Sequence[str], options: Options) -> dict[str, ModuleType]:
    unknown = [name for name in names if name not in SUITES]
    if unknown:
        raise ValueError(f"there is no suite {unknown[0]!r}; choose from {', '.join(SUITES)}")
    if options.device == "gpu":
        if set(names) - {"kernels"}:
            raise ValueError("--device gpu has only the kernels suite: python -m bench kernels --device gpu")
        return {"kernels": importlib.import_module("bench.gpu")}
    suites = {name: SUITES[name] for name in names or SUITES}
    sections = [section for suite in suites.values() for section in suite.SECTIONS]
    unknown = [section for section in options.sections if section not in sections]
    if unknown:
        raise ValueError(f"there is no section {unknown[0]!r} here; choose from {', '.join(sections)}")
    return {name: suite for name, suite in suites.items() if any(map(options.wants, suite.SECTIONS))}


def measure(suites: dict[str, ModuleType], options: Options, report: Report, path: Path) -> None:
    """Run the suites. One that fails is reported, and the others still run."""
    for name, suite in suites.items():
        start, before = time.perf_counter(), foreign_cpu_seconds()
        try:
            for table in suite.run(options):
                print(render(table), end="\n\n", flush=True)
                report.tables.append(table)
        except (RunError, DisagreementError) as error:
            print(f"{name} failed: {error}", file=sys.stderr)
            report.failed_suites.append(name)
        finally:
            seconds = time.perf_counter() - start
            report.foreign_load[name] = (foreign_cpu_seconds() - before) / seconds
            report.save(path)
        print(f"{name} took {seconds:.0f} s", file=sys.stderr)


def draw_chart(report: Report, path: Path) -> str:
    if not is_installed("matplotlib"):
        return "No chart: matplotlib is not installed"
    from bench.chart import draw

    return f"Drew {path}" if draw(report, path) else "No chart: no speedup was measured"


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser()
    arguments = parser.parse_args(argv)
    chart = arguments.chart
    if chart and chart.suffix not in CHART_FORMATS:
        parser.error(f"--chart {chart} must end in one of {', '.join(CHART_FORMATS)}")

    if arguments.load:
        try:
            report = Report.load(arguments.load)
        except (OSError, ValueError, KeyError, TypeError) as error:
            parser.error(f"--load {arguments.load} is not a saved run of this benchmark: {error}")
        print(report.preamble(), *map(render, report.tables), sep="\n\n", end="\n\n")
    else:
        try:
            options, missing_peers = choose_options(arguments)
            suites = choose_suites(arguments.suites, options)
        except ValueError as error:
            parser.error(str(error))
        report = Report.begin(options, missing_peers)
        path = arguments.json or ROOT / "bench" / "results" / time.strftime("%Y%m%d-%H%M%S.json")
        try:
            report.save(path)
        except OSError as error:
            parser.error(f"--json {path} cannot be written: {error.strerror}")
        print(report.preamble(), end="\n\n", flush=True)
        measure(suites, options, report, path)
        print(f"Wrote {path}", file=sys.stderr)
        chart = chart or path.with_suffix(".png")

    print("### Targets", render_targets(report.tables), *report.caveats(), sep="\n\n", flush=True)
    if chart:
        print(draw_chart(report, chart), file=sys.stderr)
    return 1 if report.failed_suites else 0


if __name__ == "__main__":
    sys.exit(main())
