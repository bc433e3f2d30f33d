"""Train and cache models without attacking them."""

import argparse

from harness.cli.options import MODEL_OPTIONS, RUN_OPTIONS, add_config, add_settings, read_settings
from harness.cli.terminal import print_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser, [*MODEL_OPTIONS, *RUN_OPTIONS, "fresh"])
    add_config(parser)


def run(arguments: argparse.Namespace) -> int:
    settings = read_settings(arguments)

    from harness.engine.items import check_plan
    from harness.planning.setup import Setup
    from harness.runtime.environment import isolated
    from harness.runtime.progress import Messenger

    with isolated():
        setup = Setup(settings, Messenger(), debug=arguments.debug)
        setup.build_models(with_surrogate=False)
        check_plan(setup)
        setup.train_models()
    rows = [
        [
            subject.name,
            arena.data.info.name,
            str(subject.weights.path or "trained already"),
            f"{subject.weights.history[-1]['validation_accuracy']:.2%}"
            if subject.weights.history
            else "",
        ]
        for arena in setup.arenas
        for subject in arena.subjects
    ]
    print_table(["Model", "Data", "Weights", "Validation accuracy"], rows, labels=3)
    return 1 if setup.failures else 0
