"""Tensors on the stand-in, and how an operator on them is checked, and then run or recorded."""

import weakref
from functools import partial

import torch
from torch import Tensor

from tests.gpu.stand_in import rules
from tests.gpu.stand_in.memory import allocate, is_pinned, pinned_copy, spoil
from tests.gpu.stand_in.streams import COUNTS, current_stream, fault, refuse, require_sound

NAME = "standin"
aten = torch.ops.aten
_CPU = torch.device("cpu")
_ALLOCATIONS = {"empty", "empty_strided", "empty_like", "new_empty", "new_empty_strided"}
_UNDECLARED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "_assert_tensor_metadata"}
_FACTORIES = "empty empty_strided zeros ones full arange linspace eye scalar_tensor tril_indices triu_indices"
_LEAST_UNSPOILT_BYTES = 1 << 30  # filling so much would take seconds, and as much of the host's memory
_libraries = []


class _Allocation:
    """Lives as long as any view of it. `graph` is a weak reference to the one whose capture made it, if any."""

    def __init__(self, graph=None):
        self.graph = graph and weakref.ref(graph)


class DeviceTensor(Tensor):
    """`held` is the CPU tensor that stands for its memory."""

    is_cuda = True
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held, allocation):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset(), "dtype": held.dtype}
        tensor = Tensor._make_wrapper_subclass(cls, held.shape, device=torch.device(NAME, 0), **layout)
        tensor.held, tensor.allocation = held, allocation
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        if any(kind not in (cls, Tensor) for kind in types):  # a nested tensor, which may hold one of these
            return NotImplemented
        return _dispatch(operator, *args, **kwargs or {})

    def __repr__(self):
        return f"DeviceTensor({tuple(self.shape)}, {self.dtype})"

    def data_ptr(self):
        return self.held.data_ptr()

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        return self.detach().cpu().numpy()

    def record_stream(self, stream):
        """Queued work keeps its tensors alive here."""


def register():
    """What makes a tensor on the device from none has no `DeviceTensor` to dispatch on."""
    library = torch.library.Library("aten", "IMPL")
    for packet in (getattr(aten, name) for name in _FACTORIES.split()):
        for operator in (getattr(packet, overload) for overload in packet.overloads()):
            if not any("Tensor" in str(argument.type) for argument in operator._schema.arguments):
                library.impl(operator, partial(_dispatch, operator), "PrivateUse1")
    library.impl("_copy_from", lambda source, target, non_blocking=False: _copy(target, source), "PrivateUse1")
    _libraries.append(library)


def launch(kernel, *arguments, **options):
    """Queue `kernel`, a function that reads and writes CPU tensors, as one launch on these device tensors."""
    tensors = _tensors_in((arguments, options))
    if not all(isinstance(tensor, DeviceTensor) for tensor in tensors):
        raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
    _submit(partial(kernel, *_held(arguments), **_held(options)), "launches", tensors)


def _dispatch(operator, *arguments, **options):
    if rules.is_composite(operator):
        return operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *arguments, **options)
    if operator is aten.copy_.default:
        return _copy(*arguments, **options)
    if operator is aten._to_copy.default and options.get("device") == _CPU:
        return _to_host(*arguments, **options)
    if operator.is_view or rules.name_of(operator) in _UNDECLARED_VIEWS:
        views, base = operator(*_held(arguments), **_held(options)), arguments[0]
        with torch.inference_mode(base.is_inference()):
            return _map(lambda view: DeviceTensor(view, base.allocation), views)
    if torch.Tag.inplace_view in operator.tags:
        return _set_held(arguments[0], operator(aten.alias(arguments[0].held), *_held(arguments[1:]), **options))
    require_sound()
    if rules.name_of(operator) in _ALLOCATIONS:
        made = operator(*_held(arguments), **_held(options))
        made = spoil(made) if made.nbytes < _LEAST_UNSPOILT_BYTES else made
        return made if options.get("device") == _CPU else _new(made)
    return _compute(operator, arguments, options)


def _compute(operator, arguments, options):
    queue, tensors = current_stream().queue, _tensors_in((arguments, options))
    rules.require_kernel(operator, tensors[0] if tensors else None)
    for tensor in tensors:
        if not isinstance(tensor, DeviceTensor) and rules.copies_host_tensor(operator, tensor, arguments):
            queue.wait(f"{operator} copies a host tensor")
            COUNTS.add("copies_in")
    if rules.waits(operator, arguments, options):
        queue.wait(f"{operator} waits for the device")
    held = _held((arguments, options))
    if queue.graph:
        results = _record(operator, held, tensors)
        if rules.uses_cublas(operator):
            queue.graph.use_workspace()
    else:
        queue.run()
        COUNTS.add("launches")
        results = _run(operator, *held)
    written = {id(tensor.held): tensor for tensor in tensors if isinstance(tensor, DeviceTensor)}

    def on_device(result):
        return _set_held(written[id(result)], result) if id(result) in written else _new(result)

    return results if options.get("device") == _CPU else _map(on_device, results)


def _run(operator, arguments, options):
    try:
        with torch.inference_mode():
            return operator(*arguments, **options)
    except (RuntimeError, IndexError) as error:
        if "ZeroDivisionError" in str(error):  # CUDA gives some number
            divisor = torch.as_tensor(arguments[1])
            return _run(operator, (arguments[0], divisor.where(divisor != 0, 1), *arguments[2:]), options)
        if rules.is_device_assert(operator, error):
            fault(f"{operator}: {error}")
        raise


def _record(operator, held, tensors):
    """A capture computes nothing, so the results hold rubbish until a replay. A trial on zeros gives their shapes."""
    originals = {}

    def blank(tensor):
        if tensor.is_floating_point() and not operator._schema.is_mutable:
            return tensor
        originals[id(zeros := torch.zeros_like(tensor))] = tensor
        return zeros

    def kept(result):
        if (target := originals.get(id(result))) is None:
            return spoil(result)
        return target if target.shape == result.shape else target.resize_(result.shape)

    numbers = {id(tensor) for tensor in tensors if not isinstance(tensor, DeviceTensor)}
    held = _map(lambda tensor: tensor.clone() if id(tensor) in numbers else tensor, held)  # as they are now, for good
    results = None if rules.name_of(operator) == "_assert_async" else _map(kept, _run(operator, *_map(blank, held)))
    buffers = _tensors_in(results)

    def again():
        for buffer, result in zip(buffers, _tensors_in(_run(operator, *held)), strict=True):
            if buffer is not result and buffer.shape == result.shape:  # `embedding_bag`'s by-products vary
                buffer.copy_(result)

    _submit(again, "launches", tensors)
    return results


def _copy(target, source, non_blocking=False):
    """Only a plain copy to or from pinned memory is left for later. Any other is over when it returns."""
    if not isinstance(source, Tensor) or (source.is_cpu and not source.dim() and target.dim()):
        return target.fill_(source)
    queue, work = current_stream().queue, partial(Tensor.copy_, *_held((target, source)))
    torch.broadcast_to(_held(source), target.shape)  # which refuses a wrong shape now
    host, kind = (source, "copies_in") if source.is_cpu else (target, "copies_out")
    if not host.is_cpu:
        _submit(work, "launches", (target, source))
    elif target.numel():
        direct = is_pinned(host) and host.is_contiguous()
        if not (direct and non_blocking):
            refuse("a copy that blocks, or uses pageable memory", [queue.graph] if queue.graph else [])
        if non_blocking and not direct and host is source:
            work = partial(target.held.copy_, source.clone())
        _submit(work, kind, (target, source))
        if not non_blocking or (not direct and host is target):
            queue.wait("a blocking copy")
    return target


def _to_host(source, non_blocking=False, dtype=None, **_):
    target = spoil(torch.empty_like(source.held, dtype=dtype))
    return _copy(pinned_copy(target) if non_blocking else target, source, non_blocking)


def _submit(task, kind, tensors):
    queue = current_stream().queue
    if graph := queue.graph:
        allocations = [tensor.allocation for tensor in tensors if isinstance(tensor, DeviceTensor)]
        graph.borrowed |= {weakref.ref(each) for each in allocations if not each.graph or each.graph() is not graph}
    queue.submit(task, kind)


def _new(held):
    if graph := current_stream().queue.graph:
        graph.made.append(held)
    return DeviceTensor(held, allocate(_Allocation(graph), held.nbytes))


def _set_held(tensor, held):
    if (tensor.shape, tensor.stride()) != (held.shape, held.stride()):
        with torch.inference_mode(tensor.is_inference()):
            tensor.data = DeviceTensor(held, tensor.allocation)
    tensor.held = held
    return tensor


def _held(given):
    return _map(lambda each: _CPU if type(each) is torch.device else getattr(each, "held", each), given, torch.device)


def _map(function, given, also=Tensor):
    """torch's `tree_map` would double the cost of an operator."""
    if isinstance(given, (Tensor, also)):
        return function(given)
    if isinstance(given, (list, tuple)):
        items = [_map(function, each, also) for each in given]
        return given._make(items) if hasattr(given, "_make") else type(given)(items)
    if isinstance(given, dict):
        return {key: _map(function, each, also) for key, each in given.items()}
    return given


def _tensors_in(given):
    found = []
    _map(found.append, given)
    return found
