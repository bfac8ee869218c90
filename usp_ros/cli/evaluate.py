"""Score a method, or an experiment's runs, on a dataset or a labelled bag.

With --json or --experiment, running the same command again resumes a killed run.
"""

import argparse
from pathlib import Path

from usp_ros.cli import options as shared
from usp_ros.errors import SettingError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", type=shared.path, metavar="DATA", help="A dataset's root, a folder of frames or a bag.")
    parser.add_argument("--rounds", type=shared.positive(int), help="How often to drive the conditions. Default: 1.")
    parser.add_argument("--reset-between", action="store_true", help="Start each condition from the source.")
    shared.add_json(parser)
    parser.add_argument("--experiment", type=shared.path, metavar="FILE", help="Such as config/experiments/*.yaml.")
    parser.add_argument("--out", type=shared.path, metavar="DIR", help="For its results. Default: results/EXPERIMENT.")
    shared.add_data(parser)
    shared.add_model(parser)


def run(options: argparse.Namespace) -> None:
    from functools import lru_cache

    from usp_ros.bench.evaluate import check_data, evaluate
    from usp_ros.bench.experiment import Experiment, Protocol, file_name, load_experiment
    from usp_ros.bench.results import comparison, summary
    from usp_ros.data.sources import open_dataset
    from usp_ros.model.checkpoint import load_checkpoint
    from usp_ros.model.network import Network
    from usp_ros.settings import Settings

    if options.json if options.experiment else options.out:
        raise SettingError("one run writes to --json FILE, and an --experiment to --out DIR")
    if options.experiment:
        experiment = load_experiment(options.experiment, shared.chosen(options))
        folder = options.out or Path("results") / options.experiment.stem
        paths = {name: folder / file_name(name) for name in experiment.runs}
    else:
        settings = Settings(**shared.chosen(options))
        name = options.json.stem if options.json else settings.method
        experiment, paths = Experiment((), Protocol(), {name: settings}), {name: options.json}
    protocol = Protocol(
        options.rounds or experiment.protocol.rounds, options.reset_between or experiment.protocol.reset_between
    )
    options.split = options.split or experiment.split
    load, results = lru_cache(1)(load_checkpoint), []
    with open_dataset(options.data, **shared.data(options)) as whole:
        dataset = whole.select(options.conditions or experiment.conditions)
        check_data(dataset)
        for name, settings in experiment.runs.items():
            network = Network(load(settings.model), settings.device, settings.precision, settings.engine)
            results.append(evaluate(network, settings, dataset, protocol, name, paths[name]))
            print(f"{name}: {settings.title}\n{summary(results[-1])}\n", flush=True)
    if options.experiment:
        print(f"{comparison(results)}\n\nFor pictures and charts: usp report {folder}/*.json")
