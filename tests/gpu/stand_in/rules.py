"""Where an operator behaves otherwise on CUDA than on the CPU."""

import re
from functools import cache
from importlib.resources import files

import torch

_has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
_QUANTISED_ON_CUDA = {"embedding_bag_byte_rowwise_offsets", "embedding_bag_4bit_rowwise_offsets"}
_PRODUCTS = {"mm", "bmm", "addmm", "baddbmm", "mv", "addmv", "dot", "linear", "matmul"}
_WHOLE = {"linear", "matmul", "gru", "lstm", "gru_cell", "lstm_cell"}  # for speed, or as their parts need a GPU
_INDEXING = {"index", "index_put", "_index_put_impl"}
_FILLS = {"masked_fill", "index_fill"}
_BAD_INDEX = re.compile(r"(?<!Dimension )out of (range|bounds|DATA bounds)|Expected idx|[Ii]nvalid index")


@cache
def name_of(operator):
    """The same for its in-place form."""
    return operator.overloadpacket.__name__.removesuffix("_")


@cache
def is_composite(operator):
    """Whether torch runs it as other operators, on any device."""
    return name_of(operator) not in _WHOLE and _has_kernel(operator.name(), "CompositeImplicitAutograd")


@cache
def _cpu_only():
    """By torch's own list of its operators, since this build has no CUDA kernel to ask for."""
    text = (files("torchgen") / "packaged/ATen/native/native_functions.yaml").read_text()
    entries = {entry.partition("(")[0]: entry for entry in re.sub(r"#.*", "", text).split("\n- func: ")[1:]}

    def lacks_cuda(entry):
        if delegate := re.search(r"structured_delegate: (\S+)", entry):
            return lacks_cuda(entries[delegate[1]])
        return "dispatch:" in entry and not re.search(r"\bCUDA\b|Composite|ufunc_inner_loop", entry)

    return {f"aten::{name}" for name, entry in entries.items() if lacks_cuda(entry)}


@cache
def _has_cuda_kernel(operator):
    if operator.namespace == "aten":
        return operator.name() not in _cpu_only()
    if operator.namespace == "quantized":
        return name_of(operator) in _QUANTISED_ON_CUDA
    return _has_kernel(operator.name(), "CUDA") or _has_kernel(operator.name(), "CompositeExplicitAutograd")


def require_kernel(operator, first):
    if not _has_cuda_kernel(operator):
        raise NotImplementedError(f"Could not run '{operator.name()}' with arguments from the 'CUDA' backend.")
    if name_of(operator) in _PRODUCTS and not first.is_floating_point():
        raise NotImplementedError(f'"{name_of(operator)}_cuda" not implemented for {first.dtype}')


def uses_cublas(operator):
    return name_of(operator) in _PRODUCTS


def copies_host_tensor(operator, tensor, arguments):
    """Whether it first copies this host tensor to the device, or else reads it as a number. Most take neither."""
    name = name_of(operator)
    if name in _INDEXING and any(tensor is index for index in arguments[1]):
        return True
    takes_numbers = torch.Tag.pointwise in operator.tags or name in {"fill", "floor_divide", "rsub", *_FILLS}
    if not tensor.dim() and (takes_numbers or (name in _INDEXING and tensor is not arguments[0])):
        return name == "where" or (name in _INDEXING and not _fills_by_mask(arguments))
    raise RuntimeError(f"Expected all tensors to be on the same device, but {operator} was given one on the cpu")


def waits(operator, arguments, options):
    """Whether the host needs a value from the device to go on, be that a result or a result's size."""
    name = name_of(operator)
    if name in _INDEXING:
        return any(map(_is_mask, arguments[1])) and not _fills_by_mask(arguments)
    if name in _FILLS:
        return isinstance(arguments[-1], torch.Tensor) and not arguments[-1].is_cpu
    if name == "repeat_interleave":
        return options.get("output_size") is None
    if name == "segment_reduce":
        return options.get("lengths") is not None and not options.get("unsafe")
    return name == "_linalg_check_errors" or _is_tagged_as_waiting(operator)


@cache
def _is_tagged_as_waiting(operator):
    return bool({torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(operator.tags))


def _is_mask(index):
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _fills_by_mask(arguments):
    """`x[mask] = number`, which torch turns into `masked_fill_`."""
    indices = [index for index in arguments[1] if index is not None]
    one_number = len(arguments) > 2 and arguments[2].is_cpu and arguments[2].numel() == 1
    return one_number and len(indices) == 1 and _is_mask(indices[0]) and not any(arguments[3:4])


def is_device_assert(operator, error):
    """Whether only the kernel could have found this error of the CPU's."""
    return name_of(operator) == "_assert_async" or bool(_BAD_INDEX.search(str(error)))
