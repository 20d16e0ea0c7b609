"""Running a causal LM's layers on tokens that we lay out, whatever kinds of layer it has."""

import inspect
from collections.abc import Iterator
from functools import cache, partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from transformers import GradientCheckpointingLayer, PreTrainedConfig, PreTrainedModel

from hf_rlft.compat.patching import Patch, patched, without_dropout
from hf_rlft.compat.sharding import is_sharded
from hf_rlft.rollouts.attention import Attention, PackedAttention, Unsupported, attending
from hf_rlft.rollouts.mixers import Arguments, Mixer, Mixing, PackedMixing
from hf_rlft.rollouts.packing import Packing

# A module that takes one of these carries something from token to token.
_STATE_ARGUMENTS = {"cache", "cache_params", "past_key_values", "layer_past", "state", "use_cache"}
_BACKBONES: WeakKeyDictionary[nn.Module, "Backbone"] = WeakKeyDictionary()


class Backbone:
    """The layers of a causal LM through which one token reaches another. All the others treat tokens one by one.

    They are found by their structure, and not by the model's name. Get one from `backbone_of`.

    Attributes:
        attentions: The layers that call transformers' attention interface.
        mixers: The others.
    """

    def __init__(self, lm: PreTrainedModel) -> None:
        if getattr(lm.config.get_text_config(), "attn_temperature_tuning", False):
            # Only past thousands of tokens, where the self-check does not look.
            raise Unsupported("the model scales its attention by a token's place in the row")
        modules = list(lm.get_decoder().modules())
        self.attentions = [module for module in modules if _calls_attention(module)]
        self.mixers = [Mixer(module) for module in dict.fromkeys(_find_mixers(lm.get_decoder()))]
        configs = [lm.config, *(getattr(module, "config", None) for module in modules)]
        self._configs = list({id(one): one for one in configs if isinstance(one, PreTrainedConfig)}.values())

        self._models = [module for module in lm.modules() if isinstance(module, PreTrainedModel) and module is not lm]
        self._stretching = [
            module for module in modules if hasattr(module, "rope_type") and _rope_limits(module.config)
        ]
        # The trial's passes would not go through what gathers the weights. Whole rows need no trial.
        if self.mixers and not is_sharded(lm):
            self._try_mixers(lm)

    @property
    def hands_on_state(self) -> bool:
        return all(mixer.hands_on_state for mixer in self.mixers)

    def patches(self, attention: Attention, mixing: Mixing, longest: int) -> list[Patch]:
        """Return the patches for a pass.

        Args:
            longest: The length of the batch's longest row, had it not been packed.
        """
        return [
            *attending(self.attentions, self._configs, attention),
            *((mixer.module, "forward", partial(_mix, mixing, mixer)) for mixer in self.mixers),
            *((module, "forward", partial(_rotate, module, longest)) for module in self._stretching),
            # It waits for the device, to look for padding that packed tokens do not have.
            *((model, "warn_if_padding_and_no_attention_mask", lambda *args: None) for model in self._models),
        ]

    def _try_mixers(self, lm: PreTrainedModel) -> None:
        """Find out, for one mixer of each class, whether it can hand on its state."""
        examples: dict[type, tuple[Mixer, Arguments]] = {}
        packing = Packing(lm.device)
        packing.add([0, 0])

        def note(mixer: Mixer, arguments: Arguments) -> Any:
            examples.setdefault(type(mixer.module), (mixer, arguments))
            return PackedMixing(packing).whole(mixer, arguments)

        with torch.inference_mode(False), without_dropout(lm):
            with torch.no_grad(), patched(self.patches(PackedAttention(packing), note, len(packing))):
                run_backbone(lm, packing.input_ids, packing.position_ids)
            torch.clear_autocast_cache()
            with torch.enable_grad():
                verdicts = {kind: mixer.try_handing_on(arguments) for kind, (mixer, arguments) in examples.items()}
        for mixer in self.mixers:
            mixer.hands_on_state = verdicts.get(type(mixer.module), True)


def backbone_of(lm: PreTrainedModel) -> Backbone:
    if lm not in _BACKBONES:
        _BACKBONES[lm] = Backbone(lm)
    return _BACKBONES[lm]


def vocabulary_size(lm: PreTrainedModel) -> int:
    """Return the number of the head's rows, which a sharded weight does not show."""
    head = lm.get_output_embeddings()
    return getattr(head, "original_module", head).out_features


def is_rotary(lm: PreTrainedModel) -> bool:
    return any(hasattr(module, "rope_type") for module in lm.get_decoder().modules())


def rope_limit(lm: PreTrainedModel) -> tuple[int | None, bool]:
    """Return the length past which the rotary frequencies depend on a batch's longest row, if they ever do.

    Also return whether they change once at that length, as long RoPE's do, and not with each token.
    """
    return min(_rope_limits(lm.config.get_text_config(decoder=True)), default=(None, False))


def run_backbone(lm: PreTrainedModel, input_ids: Tensor, position_ids: Tensor, **kwargs: Any) -> Any:
    """Return the output of all but the head. Call under `Backbone.patches`."""
    return _body(lm)(input_ids=input_ids, position_ids=position_ids, **{"use_cache": False, **kwargs})


def _body(lm: PreTrainedModel) -> Any:
    inner = (child for child in lm.children() if isinstance(child, PreTrainedModel))
    return next(inner, lm.get_decoder()) if lm.base_model is lm else lm.base_model


def _calls_attention(module: nn.Module) -> bool:
    kind: type = type(module)
    return _is_attention(kind)


@cache
def _is_attention(kind: type) -> bool:
    functions = (inspect.unwrap(x) for base in kind.__mro__ for x in vars(base).values() if inspect.isfunction(x))
    return not issubclass(kind, PreTrainedModel) and any(
        "ALL_ATTENTION_FUNCTIONS" in function.__code__.co_names for function in functions
    )


def _find_mixers(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the outermost modules that carry a state, and are neither attention nor a whole layer of the model."""
    for child in module.children():
        is_container = isinstance(child, nn.ModuleList | nn.ModuleDict | GradientCheckpointingLayer | PreTrainedModel)
        if is_container or isinstance(module, nn.ModuleList) or any(_calls_attention(x) for x in child.modules()):
            yield from _find_mixers(child)
        elif _STATE_ARGUMENTS & inspect.signature(child.forward).parameters.keys() or any(
            isinstance(part, nn.Conv1d) for part in child.modules()
        ):
            yield child


def _mix(mixing: Mixing, mixer: Mixer, *args: Any, **kwargs: Any) -> Any:
    return mixing(mixer, mixer.arguments(args, kwargs))


def _rope_limits(config: Any) -> list[tuple[int, bool]]:
    """Return each length past which the rotary frequencies change, and whether they change only once."""
    given = getattr(config, "rope_parameters", None) or {}
    limits = []
    for rope in [given] if "rope_type" in given else [rope for rope in given.values() if isinstance(rope, dict)]:
        if rope["rope_type"] == "longrope":
            limits.append((rope["original_max_position_embeddings"], True))
        elif "dynamic" in rope["rope_type"]:
            limits.append((config.max_position_embeddings, False))
    return limits


def _rotate(rotary: nn.Module, longest: int, states: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Show a rotary embedding one more position, from which it picks the frequencies that the whole batch would get."""
    position_ids = nn.functional.pad(position_ids, (0, 1), value=longest - 1)
    return tuple(part[..., :-1, :] for part in type(rotary).forward(rotary, states, position_ids, *args, **kwargs))
