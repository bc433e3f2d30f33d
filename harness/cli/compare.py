"""Compare models or runs on the same images, with paired tests."""

import argparse
from pathlib import Path
from typing import Any

from harness.cli.terminal import print_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folders", metavar="RUN", nargs="+", help="each later run is compared with the first"
    )
    parser.add_argument(
        "--csv", metavar="FILE", help="also write the differences under every attack"
    )


def run(arguments: argparse.Namespace) -> int:
    from harness.analysis.comparison import compare
    from harness.analysis.units import describe_setting
    from harness.core.storage import write_text
    from harness.records.folder import RunFolder
    from harness.records.schema import CLEAN, WORST_CASE
    from harness.reports.render.formatting import csv_table

    folders = [*map(RunFolder, arguments.folders)]
    table, caveats = compare(folders)
    manifest = folders[0].manifest()
    if arguments.csv is not None:
        write_text(Path(arguments.csv), csv_table(table))

    def case(row: dict[Any, Any]) -> str:
        if row["attack"] == CLEAN:
            return CLEAN
        where = describe_setting(manifest, row["dataset"], row["threat"], row["eps"])
        return f"{row['attack']}, {where.removeprefix('at ')}"

    pair = ["dataset", "first_run", "first", "second_run", "second"]
    for (dataset, first_run, first, second_run, second), group in table.groupby(pair, sort=False):
        if WORST_CASE in set(group["attack"]):
            group = group[group["attack"].isin([CLEAN, WORST_CASE])]
        print(f"On {dataset}: A is {first} in {first_run}, and B is {second} in {second_run}.")
        rows = [
            [
                case(row),
                f"{row['first_accuracy']:.1%}",
                f"{row['second_accuracy']:.1%}",
                f"{100 * row['difference']:+.1f} "
                f"({100 * row['low']:+.1f} to {100 * row['high']:+.1f})",
                f"{row['only_first']} / {row['only_second']}",
                f"{row['p']:.3g}",
            ]
            for row in group.to_dict("records")
        ]
        header = ["Case", "A", "B", "B − A, points (95%)", "Right in only A / only B", "McNemar p"]
        if not manifest.scoring.has_one_class:
            header[1:3] = (f"{manifest.scoring.measure.capitalize()}, {side}" for side in "AB")
            header[-2:] = "Images better in A / in B", "p"
        print_table(header, rows)
    for caveat in caveats:
        print(caveat)
    return 0
