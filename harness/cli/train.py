"""Train models and cache their weights, without attacking them."""

import argparse

from harness.cli.options import MODEL_OPTIONS, RUN_OPTIONS, add_grouped_settings, read_settings
from harness.cli.terminal import print_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_grouped_settings(parser, [*MODEL_OPTIONS, *RUN_OPTIONS, "fresh", "seeds"])


def run(arguments: argparse.Namespace) -> int:
    settings = read_settings(arguments)

    from harness.loading.early_checks import check_before_training
    from harness.loading.models import build_models, train_models
    from harness.loading.run_inputs import read_inputs
    from harness.runtime.environment import isolated
    from harness.runtime.journal import Journal
    from harness.runtime.progress import Messenger

    journal = Journal(Messenger(), arguments.debug)
    with isolated():
        inputs = read_inputs(settings, journal)
        groups = build_models(inputs, journal, with_surrogate=False)
        check_before_training(inputs, groups)
        groups = train_models(groups, journal)
    rows = []
    for group in groups:
        for loaded in group.loaded_models:
            history = loaded.weights.history
            accuracy = f"{history[-1]['validation_accuracy']:.2%}" if history else ""
            weights = str(loaded.weights.path or "trained already; harden trains it further")
            rows.append([loaded.name, group.protocol.name, weights, accuracy])
    print_table(["Model", "Data", "Weights", "Validation accuracy"], rows, labels=3)
    return 1 if journal.failures else 0
