"""Every spelling of dense features, for the general reader."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from serrate.core.rows import Array, ranges
from serrate.core.signature import DenseFeature
from serrate.errors import InvalidRequest, MissingFeature
from serrate.wire.convert import Converter
from serrate.wire.numbers import Admit, Locate, is_array, unpack
from serrate.wire.wording import shown


@dataclass(slots=True)
class Tensor:
    values: Array  # (rows * size,)
    rows: int
    locate: Locate


def missing(feature: DenseFeature, path: str) -> MissingFeature:
    return MissingFeature(f"dense feature {feature.name!r} is required, with shape {list(feature.shape)}", path)


def read_dense_cells(
    cells: Sequence[Any], feature: DenseFeature, cell_path: Callable[[int], str], convert: Converter
) -> Tensor:
    """A row from each cell."""
    if convert.has_default(feature) and any(cell is None for cell in cells):
        return read_cells_with_gaps(cells, feature, cell_path, convert)
    level = []
    for row, cell in enumerate(cells):
        if cell is None:
            raise missing(feature, cell_path(row))
        if is_array(cell):
            array = unpack(cell, cell_path(row))
            if array.shape not in (feature.shape, (math.prod(feature.shape),)):
                raise wrong_shape(feature, f"shape {list(array.shape)}", cell_path(row))
            cell = array.reshape(feature.shape).tolist()
        level.append(cell)
    return tensor_of(flattened(level, feature.shape, feature, cell_path), len(cells), feature, cell_path, convert)


def flattened(
    level: Sequence[Any], shape: tuple[int, ...], feature: DenseFeature, cell_path: Callable[[int], str]
) -> Sequence[Any]:
    """The numbers in cells that are each nested lists of that shape."""
    for depth, size in enumerate(shape):
        items: list[Any] = []
        for position, item in enumerate(level):
            listed = item if isinstance(item, list | tuple) else (item,)
            if len(listed) != size:
                raise wrong_shape(feature, shown(item), path_within(shape[:depth], cell_path, position))
            items += listed
        level = items
    return level


def read_cells_with_gaps(
    cells: Sequence[Any], feature: DenseFeature, cell_path: Callable[[int], str], convert: Converter
) -> Tensor:
    given, size = [row for row, cell in enumerate(cells) if cell is not None], math.prod(feature.shape)
    part = read_dense_cells([cells[row] for row in given], feature, lambda i: cell_path(given[i]), convert)
    positions = ranges(np.array(given, np.int64) * size, np.full(len(given), size))
    values = convert.fill(feature, len(cells), positions, part.values)
    return Tensor(values, len(cells), partial(path_within, feature.shape, cell_path))


def read_dense_column(
    column: object, feature: DenseFeature, path: str, convert: Converter, admit_rows: Admit
) -> Tensor:
    def cell_path(row: int) -> str:
        return f"{path}[{row}]"

    if isinstance(column, list | tuple):
        admit_rows(len(column))
        return read_dense_cells(column, feature, cell_path, convert)
    if not is_array(column):
        raise InvalidRequest(f"expected a list with a value per row or a packed array, found {shown(column)}", path)
    array, size = unpack(column, path), math.prod(feature.shape)
    if array.ndim and array.shape[1:] == feature.shape:
        rows = len(array)
    elif array.ndim == 1 and size and len(array) % size == 0:
        rows = len(array) // size
    else:
        raise wrong_shape(feature, f"a column of shape {list(array.shape)}", path)
    admit_rows(rows)
    return tensor_of(array.ravel(), rows, feature, cell_path, convert)


def tensor_of(
    numbers: Any, rows: int, feature: DenseFeature, cell_path: Callable[[int], str], convert: Converter
) -> Tensor:
    locate = partial(path_within, feature.shape, cell_path)
    return Tensor(convert.dense(numbers, feature, locate), rows, locate)


def path_within(shape: tuple[int, ...], cell_path: Callable[[int], str], position: int) -> str:
    row, within = divmod(position, math.prod(shape))
    return cell_path(row) + "".join(f"[{i}]" for i in np.unravel_index(within, shape))


def wrong_shape(feature: DenseFeature, found: str, path: str) -> InvalidRequest:
    return InvalidRequest(f"feature {feature.name!r} has shape {list(feature.shape)} in each row; found {found}", path)
