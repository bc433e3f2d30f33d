"""Train a model to withstand attacks, and report what that gained and cost.

The new weights go to RUN/hardened.safetensors, and the original is not changed.
Training is for the largest budget of each threat.

examples:
  advharness harden --models cnn --dataset digits --eps 0.1 --quick
  advharness harden --models timm:resnet18 --weights best.pt \\
      --dataset photos/ --eps 1/255 --time-limit 30m --out runs/hardened
"""

import argparse
import time
from dataclasses import fields

from harness.cli.evaluate import finish
from harness.cli.options import add_grouped_settings, read_settings
from harness.config.settings import NOT_FOR_HARDEN, HardenSettings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    names = [option.name for option in fields(HardenSettings) if option.name not in NOT_FOR_HARDEN]
    add_grouped_settings(parser, names, HardenSettings)


def run(arguments: argparse.Namespace) -> int:
    settings = read_settings(arguments, HardenSettings)
    started = time.time()  # The imports below take seconds, which count towards --time-limit.

    from harness.hardening import run as hardening
    from harness.records.hardening import WEIGHTS_FILE
    from harness.runtime.environment import isolated
    from harness.runtime.journal import Journal
    from harness.runtime.progress import Messenger

    with isolated():
        results = hardening.run(settings, Journal(Messenger(), arguments.debug, started=started))
    status = finish(results)
    print(f"Weights: {results.path / WEIGHTS_FILE}")
    return status
