"""Finding the columns of a table that hold the images and the labels, and reading the labels."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from harness.core.errors import InputError, short_list
from harness.data.formats import headers
from harness.data.formats.folders import is_image_path
from harness.data.formats.headers import IMAGE_HEADERS, matching_headers
from harness.data.formats.tables.table import DataTable, as_numpy, nesting
from harness.data.labels.names import header_key
from harness.data.options import ReadingOptions
from harness.data.split_rows import marks_split

_TEXT = (pa.string(), pa.large_string())
_BYTES = (pa.binary(), pa.large_binary())


def find_image_column(table: DataTable) -> tuple[str, list[str]]:
    """Return the column of images, and a note if there are others."""
    types = table.types
    paths = [name for name in types if types[name] in _TEXT and _is_path(table, name)]
    stored = [name for name in types if _is_encoded(types[name]) or is_array(types[name])]
    found = matching_headers(stored + paths, IMAGE_HEADERS) or stored or paths
    if not found:
        raise InputError(
            f"{table.name} has no column of images, but {_list_columns(table)}. Give it one of "
            "encoded images, of their paths, or of arrays that are H×W, H×W×C or C×H×W."
        )
    if len(found) > 1 and header_key(found[0]) not in IMAGE_HEADERS:
        raise InputError(
            f"{table.name} has several columns of images: {short_list(found)}. Rename one to "
            "'image', or remove the others."
        )
    others = [name for name in stored if name != found[0]]
    return found[0], headers.image_column_notes(table.name, found[0], others)


def find_label_column(
    table: DataTable, image: str, options: ReadingOptions
) -> tuple[str, list[str]]:
    """Return the column of labels, and a note if the choice is open to doubt."""
    names = [name for name in table.types if name != image]
    if wanted := options.label_column:
        found = [wanted] if wanted in names else matching_headers(names, [header_key(wanted)])
        if not found:
            raise InputError(
                f"{table.name} has no column '{wanted}' for --label-column, but "
                f"{_list_columns(table)}."
            )
        return found[0], []
    headed = matching_headers(names, headers.label_headers(has_x="x" in names))
    names = [name for name in names if name in headed or not _marks_split(table, name, options)]
    class_labels = [name for name in names if class_label_names(table, name)]
    found = headed[:1] or class_labels or [name for name in names if _may_be_labels(table, name)]
    if len(found) != 1:
        cause = "several columns that could be the labels" if found else "no column of labels"
        raise InputError(
            f"{table.name} has {cause}: it has {_list_columns(table)}. Name the one that holds "
            "each image's class with --label-column. One-hot columns must first be joined into one."
        )
    names.remove(found[0])
    others = [n for n in names if n in class_labels or headers.LABEL_LIKE.search(header_key(n))]
    guessed = not (headed or class_labels)
    return found[0], headers.label_column_notes(table.name, found[0], others, guessed)


def class_label_names(
    table: DataTable, column: str, in_lists: bool = False
) -> tuple[str, ...] | None:
    """Return the class names of a `ClassLabel` column, or with `in_lists` also of lists of them."""
    feature: Any = table.feature(column)
    if in_lists and "feature" in feature:
        feature = feature["feature"]
        feature = feature[0] if isinstance(feature, list) and feature else feature
    names = feature.get("names") if isinstance(feature, Mapping) else None
    return tuple(map(str, names)) if isinstance(names, list) and names else None


def read_cells(table: DataTable, column: str) -> list[str]:
    """Return a column as text. The cells are blank if it is missing or holds images or lists."""
    arrow_type = table.types.get(column)
    if arrow_type is None or pa.types.is_nested(arrow_type) or "binary" in str(arrow_type):
        return [""] * table.rows
    names: dict[Any, str] = {None: "", **dict(enumerate(class_label_names(table, column) or ()))}
    return [names.get(value, str(value).strip()) for value in table.whole(column).to_pylist()]


def _marks_split(table: DataTable, column: str, options: ReadingOptions) -> bool:
    words = read_cells(table, column) if table.types[column] in _TEXT else []
    return marks_split(column, class_label_names(table, column) or words, options.split_column)


def read_label_column(table: DataTable, column: str) -> NDArray[Any]:
    where = f"The column '{column}' of {table.name}"
    depth, arrow_type = nesting(table.types[column])
    is_multi_label = "ClassLabel" in str(table.feature(column).get("feature"))
    is_usable = depth < 2 and not is_multi_label and (_is_number(arrow_type) or arrow_type in _TEXT)
    array = table.whole(column) if is_usable else None
    if array is not None and array.null_count:
        raise _unlabelled_error(
            table, where, array.is_null().to_numpy(zero_copy_only=False), "no label"
        )
    if array is None or (labels := as_numpy(array)) is None:
        raise InputError(
            f"{where} holds {table.types[column]}, which is not one class for each image. Name a "
            "column of numbers or names with --label-column, or give --task multi-label."
        )
    blank = np.isin(labels, ["", "-1"] if arrow_type in _TEXT else [-1])
    if not depth and blank.any():
        value = labels[blank][:1].tolist()[0]
        raise _unlabelled_error(table, where, blank, f"{value!r}, for unlabelled,")
    return labels


def is_array(arrow_type: Any) -> bool:
    depth, values = nesting(arrow_type)
    return depth in (2, 3) and _is_number(values)


def _unlabelled_error(
    table: DataTable, where: str, rows: NDArray[np.bool_], what: str
) -> InputError:
    fix = "Pass a split with labels, such as validation" if rows.all() else "Filter those rows out"
    return InputError(
        f"{where} has {what} in {rows.sum():,} of {len(rows):,} rows, first in row "
        f"{table.original_row(int(rows.argmax()))}. {fix}."
    )


def _is_encoded(arrow_type: Any) -> bool:
    """Tell whether a type is bytes, or the struct in which `datasets.Image` stores an image."""
    if not pa.types.is_struct(arrow_type):
        return arrow_type in _BYTES
    return sorted(field.name for field in arrow_type) in (["bytes"], ["path"], ["bytes", "path"])


def _is_path(table: DataTable, column: str) -> bool:
    first = table.read(column, 0, 1)[0].as_py() or ""
    return is_image_path(first) or ("://" in first and header_key(column) in IMAGE_HEADERS)


def _is_number(arrow_type: Any) -> bool:
    checks = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean)
    return any(check(arrow_type) for check in checks)


def _may_be_labels(table: DataTable, column: str) -> bool:
    arrow_type, key = table.types[column], header_key(column)
    if headers.NEVER_LABELS.fullmatch(key) or column.startswith("__index"):
        return False
    return not _is_path(table, column) if arrow_type in _TEXT else _is_number(arrow_type)


def _list_columns(table: DataTable) -> str:
    return short_list(map(repr, table.types), 12) or "no columns"
