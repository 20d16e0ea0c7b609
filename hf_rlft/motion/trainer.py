"""Trainers whose validation also measures motions or captions, and whose rewards can see the motion."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from peft.utils.other import TrainableTokensWrapper
from torch import Tensor, nn

from hf_rlft.motion.decoding import SharedDecoder
from hf_rlft.trainers.grpo import GRPOTrainer
from hf_rlft.trainers.measuring import MeasuringTrainer
from hf_rlft.trainers.ppo import PPOTrainer
from hf_rlft.trainers.rates import OwnRatesTrainer
from hf_rlft.trainers.sft import WeightedSFTTrainer


class MotionSFTTrainer(MeasuringTrainer, OwnRatesTrainer, WeightedSFTTrainer):
    def own_rates(self) -> dict[nn.Module, float]:
        if self.args.token_learning_rate is None:
            return {}
        rows = (module for module in self.model.modules() if isinstance(module, TrainableTokensWrapper))
        return dict.fromkeys(rows, self.args.token_learning_rate)


class MotionGRPOTrainer(MeasuringTrainer, GRPOTrainer):
    """Gives a reward or a cost with a parameter `motions` each completion's `Motion`, from `decoder`.

    Args:
        prompt_ids: `MotionLM.prompt_ids`, for the column `codes` or `caption`. Without it TRL tokenizes the column
            `prompt`, and takes `<Motion_3>` in a caption for a code.
    """

    def __init__(
        self,
        *args: Any,
        decoder: SharedDecoder,
        prompt_ids: Callable[[list[Any]], list[list[int]]] | None = None,
        **kwargs: Any,
    ) -> None:
        self.decoder, self.prompt_ids = decoder, prompt_ids
        super().__init__(*args, **kwargs)

    def tokenize_prompts(self, prompts: list[Any]) -> list[list[int]] | None:
        if self.prompt_ids is None:
            return None
        return self.prompt_ids([row.get("codes") or row["caption"] for row in self.rollout_inputs])

    def guard(self, name: str, scorer: Any) -> Any:
        return super().guard(name, self.decoder.serving(scorer))

    def on_scored(self, *args: Any) -> None:
        self.decoder.forget()
        super().on_scored(*args)


class MotionPPOTrainer(MotionGRPOTrainer, PPOTrainer):
    pass


@contextmanager
def code_dropout(lm: Any, code_ids: Sequence[int], share: Callable[[], float]) -> Iterator[None]:
    """In training, swap the current share of the codes that an LM reads for random ones. Its targets stay as they are.

    The next code follows so well from the last few that a model which can trust them all but ignores the caption.
    """

    def swap(embedding: nn.Module, args: tuple[Tensor]) -> tuple[Tensor] | None:
        if not (embedding.training and torch.is_grad_enabled() and share()):
            return None
        [ids], codes = args, args[0].new_tensor(code_ids)
        is_swapped = torch.isin(ids, codes) & (torch.rand(ids.shape, device=ids.device) < share())
        return (torch.where(is_swapped, codes[torch.randint_like(ids, len(codes))], ids),)

    with lm.get_input_embeddings().register_forward_pre_hook(swap):
        yield
