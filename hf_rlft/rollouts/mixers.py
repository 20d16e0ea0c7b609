"""Packed tokens through the layers that mix them without attention: linear attention, Mamba and convolutions.

Such a mixer is run in one of two ways. If it keeps its state through transformers' cache methods, it reads each
segment once, starting from the state in which the segment's parent ended. Any other is given whole rows.
"""

import inspect
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from hf_rlft.compat.sharding import has_collectives_within
from hf_rlft.rollouts.packing import LEAST_SEGMENT, Packing, Segment

Arguments = dict[str, Any]
# The errors of a model's code that was called in a way that it does not expect.
MISFITS = (AttributeError, IndexError, KeyError, NotImplementedError, RuntimeError, TypeError, ValueError)
_PROBE_PROMPT, _PROBE_REACH = 12, 6
# A mixer that drops its state is off by about 1, and rounding in bf16 by a few hundredths.
_PROBE_TOLERANCE = 0.2
# A state that decays fast passes on less gradient than this share, which is rounding.
_PROBE_FLOOR = 1e-5


class MixerState:
    """One mixer's state for some rows, with the methods of transformers' `Cache` that mixers call.

    transformers' own cache copies each state into a buffer, which would cut it off from its gradient.
    """

    def __init__(self, tensors: dict[tuple[str, int], Tensor] | None = None) -> None:
        self.tensors = tensors or {}

    @classmethod
    def join(cls, states: Sequence["MixerState"]) -> "MixerState":
        return cls({name: torch.cat([state.tensors[name] for state in states]) for name in states[0].tensors})

    def select(self, rows: Tensor | slice) -> "MixerState":
        return MixerState({name: tensor[rows] for name, tensor in self.tensors.items()})

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self.tensors.get(("conv", state_idx))

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self.tensors.get(("recurrent", state_idx))

    def update_conv_state(self, inputs: Tensor, layer_idx: int, state_idx: int = 0, *, conv_kernel_size: int) -> Tensor:
        """Return the inputs `(B, channels, T)` after those that came before, and keep the last few."""
        if (before := self.get_conv_state(layer_idx, state_idx)) is not None:
            inputs = torch.cat([before, inputs], dim=-1)
        last = inputs[..., -conv_kernel_size:]
        self.tensors["conv", state_idx] = nn.functional.pad(last, (conv_kernel_size - last.size(-1), 0))
        return inputs

    def update_recurrent_state(self, state: Tensor, layer_idx: int, state_idx: int = 0) -> Tensor:
        self.tensors["recurrent", state_idx] = state
        return state

    def has_previous_state(self, layer_idx: int | None = None, state_idx: int | None = None) -> bool:
        return bool(self.tensors)

    def is_recording_past(self, layer_idx: int) -> bool:
        return False

    def get_recurrent_states_to_keep(self, layer_idx: int | None = None) -> int:
        return 0

    def increase_count(self, layer_idx: int, state_idx: int) -> None:
        """Positions are ours to count."""


class Mixer:
    """A mixer's own `forward`, called with keywords alone.

    Attributes:
        hands_on_state: Whether it can go on from the state in which a prefix left it.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module, self.hands_on_state = module, False
        self._names = list(inspect.signature(module.forward).parameters)

    def arguments(self, args: tuple, kwargs: Arguments) -> Arguments:
        return dict(zip(self._names, args, strict=False)) | kwargs

    def forward(self, arguments: Arguments, state: MixerState | None = None) -> Any:
        return type(self.module).forward(self.module, **(arguments if state is None else {**arguments, "cache": state}))

    def on_rows(self, arguments: Arguments, tokens: Tensor, state: MixerState | None = None) -> Any:
        """Run on the rows `(n, T)` of numbers of tokens, taken from arguments that hold one packed row."""
        packed = arguments[self._names[0]].shape[:2]

        def unpack(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(unpack, value))
            if isinstance(value, Tensor) and value.shape[:2] == packed:
                return value.squeeze(0).index_select(0, tokens.flatten()).unflatten(0, tokens.shape)
            return value

        return self.forward({name: unpack(value) for name, value in arguments.items()}, state)

    def try_handing_on(self, arguments: Arguments) -> bool:
        """Whether reading in segments gives the outputs and gradients of whole rows.

        Args:
            arguments: Those of any pass over one row. They give the width and type of the mixer's input.
        """
        example, packing = arguments[self._names[0]], Packing(arguments[self._names[0]].device)
        prompt = packing.add([0] * _PROBE_PROMPT)
        for length in (_PROBE_REACH, 1):
            packing.add([0] * length, prompt)
        inputs, weights = torch.randn(2, 1, len(packing), example.size(-1), generator=torch.Generator().manual_seed(0))
        inputs, weights = inputs.to(example).requires_grad_(), weights.to(example)[:, _PROBE_PROMPT:]
        arguments = {name: None if isinstance(value, Tensor | tuple) else value for name, value in arguments.items()}
        arguments[self._names[0]], mixing = inputs, PackedMixing(packing)

        def trace(output: Any) -> tuple[Tensor, Tensor]:
            output = _hidden(output)[:, _PROBE_PROMPT:]
            return output, torch.autograd.grad((output * weights).sum(), inputs)[0]

        try:
            found, expected = trace(mixing.in_segments(self, arguments, {})), trace(mixing.whole(self, arguments))
        except MISFITS:
            return False
        pairs = [(found[0], expected[0]), (found[1][:, :_PROBE_PROMPT], expected[1][:, :_PROBE_PROMPT])]
        # These tokens lie beyond a convolution's reach, so their gradient comes through the recurrent state alone.
        pairs.append((found[1][:, : _PROBE_PROMPT - _PROBE_REACH], expected[1][:, : _PROBE_PROMPT - _PROBE_REACH]))
        return all((x - y).norm() <= _PROBE_TOLERANCE * y.norm() + _PROBE_FLOOR * expected[1].norm() for x, y in pairs)


class Mixing(Protocol):
    def __call__(self, mixer: Mixer, arguments: Arguments) -> Any:
        """Return what the mixer's `forward` should."""


class PackedMixing:
    """Lets a mixer read each packed token after the tokens before it in its own sequence."""

    def __init__(self, packing: Packing) -> None:
        self.packing = packing

    def __call__(self, mixer: Mixer, arguments: Arguments) -> Any:
        # The number of batches of segments differs from one process to the next.
        if mixer.hands_on_state and not has_collectives_within(mixer.module):
            return self.in_segments(mixer, arguments, {})
        return self.whole(mixer, arguments)

    def whole(self, mixer: Mixer, arguments: Arguments) -> Any:
        tokens, places = self._whole_rows
        return repacked([mixer.on_rows(arguments, tokens)], places)

    def in_segments(
        self, mixer: Mixer, arguments: Arguments, states: dict[Segment, MixerState], of_tips: bool = False
    ) -> Any:
        """Read each segment once.

        Args:
            states: The state at the end of each segment of earlier passes. Those of this pass are added.
            of_tips: Whether the tips' states are wanted too. If not, tips of any lengths are padded into one batch.
        """
        batches, places = self._exact_batches if of_tips else self._padded_batches
        outputs = []
        for segments, tokens in batches:
            before = [states[segment.parent] for segment in segments if segment.parent is not None]
            state = MixerState.join(before) if before else MixerState()
            outputs.append(mixer.on_rows(arguments, tokens, state))
            states |= {segment: state.select(slice(row, row + 1)) for row, segment in enumerate(segments)}
        return repacked(outputs, places)

    @cached_property
    def _whole_rows(self) -> tuple[Tensor, Tensor]:
        rows = [tip.path for tip in self.packing.tips]
        return self.packing.padded(rows), self.packing.places([rows])

    @cached_property
    def _exact_batches(self) -> tuple[list[tuple[list[Segment], Tensor]], Tensor]:
        return self._batches(set())

    @cached_property
    def _padded_batches(self) -> tuple[list[tuple[list[Segment], Tensor]], Tensor]:
        return self._batches(set(self.packing.tips))

    def _batches(self, padded: set[Segment]) -> tuple[list[tuple[list[Segment], Tensor]], Tensor]:
        """Batch the segments, parents first. Padding would spoil a final state, so most batches have one length."""
        groups = defaultdict(list)
        for segment in self.packing.segments:
            key = (1, segment.parent is None, 0) if segment in padded else (0, len(segment.lineage), segment.length)
            groups[key].append(segment)
        batches, rows = [], []
        for (is_padded, *_), segments in sorted(groups.items()):
            rows.append([segment.tokens for segment in segments])
            if is_padded and max(map(len, rows[-1])) < LEAST_SEGMENT:
                rows[-1] = [nn.functional.pad(row, (0, LEAST_SEGMENT - len(row)), value=-1) for row in rows[-1]]
            batches.append((segments, (self.packing.padded(rows[-1]) - self.packing.first).clamp(min=0)))
        return batches, self.packing.places(rows)


def _hidden(output: Any) -> Tensor:
    return output[0] if isinstance(output, tuple) else output


def repacked(outputs: list[Any], places: Tensor) -> Any:
    """Lay a mixer's outputs for batches of rows out as one packed row. Whatever else it returns is passed on."""
    hidden = torch.cat([_hidden(output).flatten(0, 1) for output in outputs]).index_select(0, places)[None]
    return (hidden, *outputs[-1][1:]) if isinstance(outputs[-1], tuple) else hidden
