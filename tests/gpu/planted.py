"""Faults to plant in a server on the stand-in. The file that `PLANTED_FAULT` names says which one is on, if any."""

import os
from pathlib import Path

from serrate.engine.backends.eager import DeviceCopies
from serrate.engine.launching import DeviceRoute, _Segment
from tests.gpu.stand_in import api
from tests.gpu.stand_in.tensors import DeviceTensor


def plant(owner, method):
    """While it is on, the decorated function stands for that method, which it is given first."""

    def decorate(fault):
        sound = getattr(owner, method)

        def either(*arguments, **options):
            if Path(os.environ["PLANTED_FAULT"]).read_text() == fault.__name__:
                return fault(sound, *arguments, **options)
            return sound(*arguments, **options)

        setattr(owner, method, either)

    return decorate


@plant(DeviceRoute, "launch")
def buffer_reused_too_soon(launch, route, rows):
    """The pinned buffer that a batch is copied from goes to the next one, with no wait for that copy."""
    flight = launch(route, rows)
    following = route.context.slot()
    following.sent = flight.slot.sent
    route.context.free.append(following)
    return flight


@plant(_Segment, "run")
def wait_during_capture(run, *arguments):
    if api.is_current_stream_capturing():
        api.current_stream().synchronize()
    return run(*arguments)


@plant(DeviceCopies, "of")
def host_tensor_in_a_device_operator(of, copies, tensor):
    """Biases stay behind."""
    return tensor if tensor.dim() == 1 else of(copies, tensor)


@plant(DeviceTensor, "clamp")
def unguarded_index(_, index, *bounds, **options):
    return index.clone()
