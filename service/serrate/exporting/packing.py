"""Recurrent layers over packed sequences, traced as layers over padded ones.

Packing sorts a batch by length and interleaves its rows, which torch.export can't trace. Here every row runs all the
steps instead. A step never sees a later one, so each row's results up to its own length are the same.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.utils import rnn

from serrate.exporting.batch_sizes import BatchSizes, MarkedSizes
from serrate.exporting.redirect import redirected
from serrate.exporting.torch_private import TRACED_TOLIST, is_free

_LAYERS = {"GRU": torch.gru, "LSTM": torch.lstm, "RNN_TANH": torch.rnn_tanh, "RNN_RELU": torch.rnn_relu}
_OPEN_ENDED = (
    "pad_packed_sequence has no `total_length`, so the model pads to the batch's longest row and the export to the "
    "full width. If the scores depend on that, give it a `total_length`"
)
_OWN_LOOP = (
    "The model reads a packed sequence's parts, in which the export gives every row the full width. Loop over the "
    "steps forwards, and take the results from pad_packed_sequence; or work on the padded tensor"
)
_doubts: ContextVar[set[str]] = ContextVar("doubts")


@dataclass(frozen=True)
class Unpacked:
    """Stands in for a `PackedSequence`. Its parts are those of one whose rows all have the full width."""

    steps: Tensor  # (rows, width, ...), with anything at all past a row's length
    lengths: Tensor  # (rows, 1)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For a model that checks with `isinstance`."""
        return rnn.PackedSequence

    def __iter__(self) -> Iterator[Any]:
        return iter((self.data, self.batch_sizes, self.sorted_indices, self.unsorted_indices))

    def to(self, *args: Any, **kwargs: Any) -> "Unpacked":
        return Unpacked(self.steps.to(*args, **kwargs), self.lengths)

    @cached_property
    def data(self) -> Tensor:
        """(width * rows, ...). Filling it bounds the lengths, so the export is tried on rows of every length."""
        _doubts.get().add(_OWN_LOOP)
        return _filled(self.steps, self.lengths, 0).transpose(0, 1).flatten(0, 1)

    @property
    def batch_sizes(self) -> BatchSizes:
        _doubts.get().add(_OWN_LOOP)
        return BatchSizes(self.lengths, self.steps.shape[1])

    @property
    def sorted_indices(self) -> Tensor:
        return torch.arange(self.lengths.shape[0])

    unsorted_indices = sorted_indices


@dataclass(frozen=True)
class _Listed:
    """Stands in for `lengths.tolist()`, with which many models call `pack_padded_sequence`."""

    tensor: Tensor  # (rows,)

    def _refuse(self, *_: object) -> NoReturn:
        raise TypeError("`tolist()` of a request's values can go only to pack_padded_sequence. Use tensor operators")

    __iter__ = __len__ = __getitem__ = __contains__ = __eq__ = _refuse


@contextmanager
def without_packing() -> Iterator[set[str]]:
    """Trace within it. It collects what could make the export's scores differ from the model's."""
    doubts: set[str] = set()
    with ExitStack() as stack:
        stack.callback(_doubts.reset, _doubts.set(doubts))
        stack.enter_context(MarkedSizes())
        stack.enter_context(redirected(TRACED_TOLIST, _tolist))
        stack.enter_context(redirected(rnn.pack_padded_sequence, _pack))
        stack.enter_context(redirected(rnn.pad_packed_sequence, _pad))
        for kind in (nn.GRU, nn.LSTM, nn.RNN):
            stack.enter_context(redirected(kind.forward, _recur))
        yield doubts


@contextmanager
def packing_in_any_order() -> Iterator[None]:
    """For the eager model: made-up rows do not come longest first, and the export does not need them to."""

    def pack(original: Any, input: Tensor, lengths: Any, batch_first: bool = False, enforce_sorted: bool = True) -> Any:
        in_order = enforce_sorted and bool((torch.as_tensor(lengths).diff() <= 0).all())
        return original(input, lengths, batch_first, in_order)

    with redirected(rnn.pack_padded_sequence, pack):
        yield


def _tolist(original: Callable[[Tensor], Any], tensor: Tensor) -> Any:
    return _Listed(tensor) if tensor.dim() == 1 and is_free(tensor.shape[0]) else original(tensor)


def _pack(_: object, input: Tensor, lengths: Any, batch_first: bool = False, enforce_sorted: bool = True) -> Unpacked:
    lengths = lengths.tensor if isinstance(lengths, _Listed) else torch.as_tensor(lengths)
    return Unpacked(input if batch_first else input.transpose(0, 1), lengths.long().unsqueeze(1))


def _unpacked(sequence: rnn.PackedSequence | Unpacked) -> Unpacked:
    """A true `PackedSequence` is one that the model has made from the parts of another."""
    if type(sequence) is Unpacked:
        return sequence
    sizes: Any = sequence.batch_sizes
    return Unpacked(sequence.data.unflatten(0, (sizes.width, sizes.lengths.shape[0])).transpose(0, 1), sizes.lengths)


def _filled(steps: Tensor, lengths: Tensor, value: float) -> Tensor:
    """With `value` past each row's length."""
    counts = steps.new_ones(steps.shape[:2], dtype=torch.int64).cumsum(1)  # (rows, width) from 1
    past = counts > counts.gather(1, lengths - 1)  # as an index, a length that torch would refuse is refused
    return steps.masked_fill(past[(..., *[None] * (steps.dim() - 2))], value)


def _pad(
    _: object,
    sequence: rnn.PackedSequence | Unpacked,
    batch_first: bool = False,
    padding_value: float = 0.0,
    total_length: int | None = None,
) -> tuple[Tensor, Tensor]:
    sequence = _unpacked(sequence)
    steps, lengths = sequence.steps, sequence.lengths
    if total_length is None:
        _doubts.get().add(_OPEN_ENDED)
    width = steps.shape[1] if total_length is None else total_length
    steps = _filled(steps[:, :width], lengths, padding_value)
    if width > steps.shape[1]:
        steps = nn.functional.pad(steps, (*[0, 0] * (steps.dim() - 2), 0, width - steps.shape[1]), value=padding_value)
    return steps if batch_first else steps.transpose(0, 1), lengths.squeeze(1)


def _recur(original: Callable[..., Any], module: Any, input: Any, hx: Any = None) -> Any:
    """One layer and direction at a time, since each has its own last state."""
    if not isinstance(input, rnn.PackedSequence):
        return original(module, input, hx)
    input = _unpacked(input)
    steps, lengths, is_lstm = input.steps, input.lengths, module.mode == "LSTM"
    sizes = [module.proj_size or module.hidden_size, module.hidden_size][: 1 + is_lstm]
    given = hx if is_lstm else [hx]
    lasts: list[list[Tensor]] = []  # the states of each layer and direction, (rows, size) each
    for layer in range(module.num_layers):
        outputs = []
        for direction in ("", "_reverse")[: 1 + module.bidirectional]:
            if hx is None:
                firsts = [steps.new_zeros(1, steps.shape[0], size) for size in sizes]
            else:
                firsts = [state[len(lasts)].unsqueeze(0) for state in given]
            states = _run(module, f"l{layer}{direction}", _reversed(steps, lengths) if direction else steps, firsts)
            lasts.append([_at(state, lengths - 1).squeeze(1) for state in states])
            outputs.append(_reversed(states[0], lengths) if direction else states[0])
        steps = torch.cat(outputs, 2)
    hidden = tuple(torch.stack(states) for states in zip(*lasts, strict=True))
    return Unpacked(steps, lengths), hidden if is_lstm else hidden[0]


def _run(module: Any, suffix: str, steps: Tensor, firsts: list[Tensor]) -> list[Tensor]:
    """Each state after every step, (rows, width, size). `firsts` are those before the first, (1, rows, size)."""
    names = ("weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr")
    w_in, w_hidden, b_in, b_hidden, _ = weights = [getattr(module, f"{name}_{suffix}", None) for name in names]
    layer: Any = _LAYERS[module.mode]
    present, first = [each for each in weights if each is not None], firsts if len(firsts) > 1 else firsts[0]
    hidden = layer(steps, first, present, module.bias, 1, 0.0, False, False, True)[0]
    if module.mode != "LSTM":
        return [hidden]
    # torch gives only an LSTM's last cell. The others follow from the gates, and are dropped if nothing reads them.
    before = torch.cat([firsts[0].transpose(0, 1), hidden[:, :-1]], 1)
    gates = nn.functional.linear(steps, w_in, b_in) + nn.functional.linear(before, w_hidden, b_hidden)  # type: ignore[arg-type]
    admit, forget, candidate, _ = gates.chunk(4, 2)
    cells = [firsts[1][0]]
    for kept, added in zip(forget.sigmoid().unbind(1), (admit.sigmoid() * candidate.tanh()).unbind(1), strict=True):
        cells.append(kept * cells[-1] + added)
    return [hidden, torch.stack(cells[1:], 1)]


def _reversed(steps: Tensor, lengths: Tensor) -> Tensor:
    """Each row backwards, from its own last step."""
    return _at(steps, (lengths - 1 - torch.arange(steps.shape[1])).clamp(0, steps.shape[1] - 1))


def _at(steps: Tensor, places: Tensor) -> Tensor:
    """(rows, width, size) at (rows, count) places."""
    return steps.gather(1, places.unsqueeze(2).expand(-1, -1, steps.shape[2]))
