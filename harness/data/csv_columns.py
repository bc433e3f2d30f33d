"""Which columns of a list hold the path, the label and the split."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from harness.core.errors import InputError, short_list
from harness.data.csv_rows import Row, is_image_path
from harness.data.folders import ANY_SPLIT_NAME

# In order of preference. The vague ones often head something else, such as an attack's target.
_CLEAR_HEADERS = (
    *("label", "labels", "class", "classname", "classid", "labelid", "labelname"),
    *("truelabel", "trueclass", "groundtruth", "gtlabel", "gt", "ytrue"),
)
_VAGUE_HEADERS = ("category", "target", "y")
LABEL_HEADERS = (*_CLEAR_HEADERS, *_VAGUE_HEADERS)
LABEL_LIKE = re.compile(r"label|class|categor|target|true|truth|^gt|^y$")
_SPLIT_HEADERS = ("split", "set", "subset")
_SPLIT_LIKE = re.compile(r"(is)?(train|val|valid|test)(ing|ation)?(set)?|k?fold|usage|phase")
NEVER_LABELS = re.compile(r"id|index|idx|imageid|unnamed0|width|height|size|fold|pred\w*")


@dataclass(frozen=True)
class Columns:
    header: Row | None
    image: int
    label: int
    split: int | None
    notes: tuple[str, ...]


def find_columns(
    above: Sequence[Row], rows: Sequence[Row], wanted: str | None, path: Path
) -> Columns:
    """`rows` name images, `above` come before them, and `wanted` is --label-column."""
    image = rows[0].image_column or 0
    known = (header_key(wanted),) if wanted else LABEL_HEADERS
    header = next((row for row in reversed(above) if _headed(row, known, image)), None)
    header = header or (above[-1] if above and len(above[-1].cells) > 1 else None)
    titles = header or Row(0, [])
    filled = sorted({at for row in rows for at, cell in enumerate(row.cells) if cell} - {image})
    headed = _headed(titles, known, image)
    if wanted and not headed:
        found = f"Its columns are {short_list(titles.filled, 12)}" if header else "Add a header row"
        raise InputError(f"{path} has no column '{wanted}' for --label-column. {found}.")
    split = _split_column(titles, rows, [at for at in filled if at not in headed[:1]])
    others = [at for at in filled if at != split]
    label = headed[0] if headed else _only_column(titles, rows[0], others, image, split, path)
    rivals = [at for at in others if at != label and titles.cell(at)]
    if header_key(titles.cell(label)) in _CLEAR_HEADERS:
        rivals = [at for at in rivals if LABEL_LIKE.search(header_key(titles.cell(at)))]
    notes = []
    if not wanted and (rivals or (titles.cell(label) and not headed)):
        not_from = (
            f", not from {short_list(repr(titles.cell(at)) for at in rivals)}" if rivals else ""
        )
        notes.append(
            f"The labels of {path.name} come from its column '{titles.cell(label)}'{not_from}. "
            "--label-column names another."
        )
    unread = [at for at in others if at != label]
    notes += _notes_on_unread(titles, rows[0], unread, image, path)
    return Columns(header, image, label, split, tuple(notes))


def _notes_on_unread(
    header: Row, first: Row, unread: Sequence[int], image: int, path: Path
) -> Iterator[str]:
    def title(at: int) -> str:
        return f"'{header.cell(at)}'" if header.cell(at) else str(at + 1)

    if paths := [title(at) for at in unread if is_image_path(first.cell(at))]:
        yield (
            f"The images of {path.name} come from its column {title(image)}, not from "
            f"{short_list(paths)}. Put another column first to use it."
        )
    if splits := [title(at) for at in unread if _SPLIT_LIKE.fullmatch(header_key(header.cell(at)))]:
        yield (
            f"The column {short_list(splits)} of {path.name} is not read as a split. To keep "
            "training rows out of the test, mark them train in a column headed 'split'."
        )


def header_key(title: str) -> str:
    """The spelling under which "Class name" and "class_name" are one header."""
    return re.sub(r"[\W_]", "", title).casefold()


def _headed(header: Row, titles: Sequence[str], image: int) -> list[int]:
    """The columns with these titles, in the titles' order. "label (text)" counts as "label"."""
    whole = [header_key(cell) for cell in header.cells]
    short = [header_key(re.sub(r"\(.*\)", "", cell)) for cell in header.cells]
    columns = [at for at in range(len(whole)) if at != image]
    return [at for title in titles for at in columns if title in (whole[at], short[at])]


def _split_column(header: Row, rows: Sequence[Row], candidates: Sequence[int]) -> int | None:
    """The column headed as the split, or else one that holds nothing but names of splits."""
    if headed := [at for at in _headed(header, _SPLIT_HEADERS, -1) if at in candidates]:
        return headed[0]
    for at in candidates:
        values = {row.cell(at).lower() for row in rows}
        # A list of trains alone, or of training images alone, has no splits to tell apart.
        if values <= ANY_SPLIT_NAME and values - {"train", "training"}:
            return at
    return None


def _only_column(
    header: Row, first: Row, others: Sequence[int], image: int, split: int | None, path: Path
) -> int:
    """The label's column where no header says so."""
    usable = [at for at in others if not NEVER_LABELS.fullmatch(header_key(header.cell(at)))]
    if not usable and (others or split is not None):
        found = f", but only {short_list(header.filled)}" if header.cells else ", but only splits"
        raise InputError(
            f"{path} has no column of labels{found}. Add one headed 'label', or name the column "
            "with --label-column."
        )
    if len(usable := [at for at in usable if first.cell(at)] or usable) > 1:
        raise InputError(
            f"{path} has several columns that could be the label. Head one 'label' in a header "
            "row, or give its header to --label-column."
        )
    return usable[0] if usable else image + 1
