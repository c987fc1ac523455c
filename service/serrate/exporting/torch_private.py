"""The exporter's uses of torch's private API."""

import dataclasses
import os
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import FakeTensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx.experimental import proxy_tensor
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from serrate import exporting
from serrate.exporting.causes import line_of
from serrate.graph.nodes import argument, nodes_in
from serrate.graph.private import parameters, writes_in_place

Path = tuple[str, ...]

TRACED_TOLIST = FakeTensor.tolist
"""What `tolist()` calls while a model is traced."""

_LIBRARIES = (torch.__path__[0] + os.sep, exporting.__path__[0] + os.sep)
_records: ContextVar[dict[type, tuple[Any, Any]]] = ContextVar("records")
"""The classes that this export registered, each with the entries that it displaced."""


def map_leaves(change: Callable[[Path, Any], Any], tree: Any, is_leaf: Callable[[Any], bool]) -> Any:
    """`tree` with `change(path, leaf)` for each leaf, in the order in which torch.export flattens it."""
    return _pytree.tree_map_with_path(lambda path, leaf: change(tuple(map(_step, path)), leaf), tree, is_leaf=is_leaf)


def leaves(tree: Any, is_leaf: Callable[[Any], bool]) -> dict[Path, Any]:
    return {tuple(map(_step, path)): leaf for path, leaf in _pytree.tree_leaves_with_path(tree, is_leaf=is_leaf)}


@contextmanager
def temporary_records() -> Iterator[None]:
    """Undoes every `register_records` within it, so that the author can still register those classes."""
    records: dict[type, tuple[Any, Any]] = {}
    token = _records.set(records)
    try:
        yield
    finally:
        _records.reset(token)
        for kind, (node, serialized) in records.items():
            _pytree._deregister_pytree_node(kind)
            if node:
                _pytree.SUPPORTED_NODES[kind], _pytree.SUPPORTED_SERIALIZED_TYPES[kind] = node, serialized


def register_records(tree: Any, is_leaf: Callable[[Any], bool]) -> None:
    """Let torch flatten and save the named tuples and dataclasses in `tree`."""

    def visit(node: Any) -> bool:
        kind, is_tuple = type(node), _pytree.is_namedtuple_instance(node)
        serialized = _pytree.SUPPORTED_SERIALIZED_TYPES.get(kind)
        named = serialized and serialized.serialized_type_name != _pytree.NO_SERIALIZED_TYPE_NAME_FOUND
        if not named and (is_tuple or dataclasses.is_dataclass(kind)):
            records = _records.get()
            records[kind] = _pytree.SUPPORTED_NODES.pop(kind, None), serialized
            name = f"{kind.__module__}.{kind.__name__}_{len(records)}"
            if is_tuple:
                _pytree._register_namedtuple(kind, serialized_type_name=name)
            else:
                _pytree._private_register_pytree_node(
                    kind,
                    _flatten,
                    partial(_unflatten, kind),
                    serialized_type_name=name,
                    flatten_with_keys_fn=_flatten_with_keys,
                )
        return is_leaf(node)

    _pytree.tree_leaves(tree, is_leaf=visit)


def first_sizes(program: ExportedProgram) -> list[Any]:
    """The symbol that each of the call's leaves began with as its first size. None for a leaf that has none."""
    sizes = (value.shape[0] if isinstance(value, Tensor) else None for value in _inputs(program))
    return [size.node._expr if isinstance(size, torch.SymInt) else None for size in sizes]


def guards_of(program: ExportedProgram) -> Iterator[tuple[Any, str | None]]:
    """Each condition on sizes that tracing relied on, with the line that asked, unless that is torch's own."""
    first: Any = next(value for value in _inputs(program) if isinstance(value, Tensor))
    for guard in first.fake_mode.shape_env.guards:
        yield guard.expr, _own_line(guard.sloc.framework_loc)


def _own_line(frame: object) -> str | None:
    if not isinstance(frame, traceback.FrameSummary):
        return None
    if frame.filename == torch.nn.modules.module.__file__:  # torch skips code that has no file, and names its caller
        return "The model's forward"
    return None if frame.filename.startswith(_LIBRARIES) else line_of(frame)


def is_free(size: object) -> bool:
    """Whether it is a number of rows or of ids, which no Python list can have."""
    return isinstance(size, torch.SymInt) and size.node.expr.is_Symbol and size.node.has_hint()


def node_of(tensor: Tensor) -> fx.Node | None:
    """The node that gave `tensor`, in the graph that is being traced."""
    mode: Any = proxy_tensor.get_proxy_mode()
    slot: Any = mode and proxy_tensor.get_proxy_slot(tensor, mode.tracer, None)
    return slot.proxy.node if slot else None


def traced_attributes(graph: fx.Graph) -> dict[fx.Node, Any]:
    """The real tensors in the graph that is being traced: plain attributes, and what `torch.tensor` made."""
    mode: Any = proxy_tensor.get_proxy_mode()
    return {node: attrgetter(node.target)(mode.tracer.root) for node in graph.find_nodes(op="get_attr")}


def memory_of(node: fx.Node) -> int | None:
    """The same number for all the views of one traced tensor."""
    traced = node.meta.get("val")
    return traced.untyped_storage()._cdata if isinstance(traced, Tensor) and traced.layout is torch.strided else None


def written_by(node: fx.Node) -> list[fx.Node]:
    written = [each.name for each in parameters(node.target) if each.written] if writes_in_place(node.target) else []
    return nodes_in([argument(node, name) for name in written])


@contextmanager
def outside_tracing() -> Iterator[None]:
    """Within it, operators run on real tensors and leave no node."""
    with torch._C.DisableTorchFunction(), _disable_current_modes(), torch.no_grad():
        yield


def has_global_hooks() -> bool:
    module = torch.nn.modules.module
    return bool(module._global_forward_hooks or module._global_forward_pre_hooks)


def writes_to(tensors: Sequence[Tensor], action: Callable[[], object]) -> bool:
    """Whether `action` would write to the memory of one of `tensors`. It is stopped before it does."""
    if tensors:
        try:
            with suppress(Exception), _ReadOnly(tensors):
                action()
        except _Written:
            return True
    return False


class _Written(BaseException):
    """Passes through any handler of a model's errors."""


class _ReadOnly(TorchDispatchMode):
    def __init__(self, tensors: Sequence[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._storages = {tensor.untyped_storage()._cdata for tensor in tensors}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = dict(zip((each.name for each in parameters(func)), args, strict=False)) | (kwargs or {})
        for tensor in _pytree.tree_leaves([given.get(each.name) for each in parameters(func) if each.written]):
            if isinstance(tensor, Tensor) and tensor.untyped_storage()._cdata in self._storages:
                raise _Written
        return func(*args, **kwargs or {})


def _inputs(program: ExportedProgram) -> list[Any]:
    pairs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
    return [node.meta.get("val") for node, spec in pairs if spec.kind is InputKind.USER_INPUT]


def _flatten(record: Any) -> tuple[list[Any], list[str]]:
    names = [field.name for field in dataclasses.fields(record)]
    return [getattr(record, name) for name in names], names


def _flatten_with_keys(record: Any) -> tuple[list[tuple[Any, Any]], list[str]]:
    values, names = _flatten(record)
    return list(zip(map(_pytree.GetAttrKey, names), values, strict=True)), names


def _unflatten(kind: type, values: Any, names: list[str]) -> Any:
    """Not through `__init__`: the values have been through any `__post_init__` already."""
    record: Any = object.__new__(kind)
    for name, value in zip(names, values, strict=True):
        object.__setattr__(record, name, value)
    return record


def _step(entry: object) -> str:
    """A dict's key, a list's position or a field's name."""
    if isinstance(entry, _pytree.MappingKey):
        return str(entry.key)
    return str(entry.idx) if isinstance(entry, _pytree.SequenceKey) else str(entry).removeprefix(".")
