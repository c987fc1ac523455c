"""The exporter's uses of torch's private API."""

from collections.abc import Callable
from typing import Any

from torch.utils import _pytree

Path = tuple[str, ...]


def map_leaves(change: Callable[[Path, Any], Any], tree: Any, is_leaf: Callable[[Any], bool]) -> Any:
    """`tree` with `change(path, leaf)` for each leaf, in the order in which torch.export flattens it."""
    return _pytree.tree_map_with_path(lambda path, leaf: change(tuple(map(_step, path)), leaf), tree, is_leaf=is_leaf)


def leaves(tree: Any, is_leaf: Callable[[Any], bool]) -> dict[Path, Any]:
    return {tuple(map(_step, path)): leaf for path, leaf in _pytree.tree_leaves_with_path(tree, is_leaf=is_leaf)}


def _step(entry: object) -> str:
    """A dict's key, a list's position or a field's name."""
    if isinstance(entry, _pytree.MappingKey):
        return str(entry.key)
    return str(entry.idx) if isinstance(entry, _pytree.SequenceKey) else str(entry).removeprefix(".")
