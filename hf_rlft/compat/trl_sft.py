"""Every use of the private names of TRL's SFT trainer, turned into hooks with names of our own."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import trl
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase
from trl.trainer.utils import FusedCausalLMOutput, global_then_local_main_first

from hf_rlft.compat.trl import UnloggedMetrics
from hf_rlft.compat.trl_batches import Batch
from hf_rlft.data.batches import TokenScores


class SFTSeams(UnloggedMetrics, trl.SFTTrainer):
    """TRL's trainer, with its loss and metrics taken from log-probabilities that a hook gives."""

    kept_columns: Sequence[str] = ()

    def score_labels(self, model: nn.Module, inputs: Batch) -> TokenScores | None:
        """Score `labels[:, 1:]`, or all of an encoder-decoder's. Return `None` to leave that to TRL's head."""
        raise NotImplementedError

    def before_preparing(self, dataset: Any, tokenizer: PreTrainedTokenizerBase, args: Any) -> Any:
        """Return what TRL should prepare in place of a dataset. The trainer may not have its `args` or `model` yet."""
        raise NotImplementedError

    def loss_with(self, model: nn.Module, inputs: Batch, weights: Tensor | None, **kwargs: Any) -> Any:
        """Return TRL's loss, with its terms multiplied by weights of shape `(B, 1)`, or that of the scores."""
        forward = partial(self._forward, model, weights)
        return super().compute_loss(_Calling(model, forward), inputs, **kwargs)

    def _forward(self, model: nn.Module, weights: Tensor | None, fused_lm_head: bool = False, **inputs: Any) -> Any:
        if not fused_lm_head:
            return model(**inputs)
        if (scores := self.score_labels(model, inputs)) is None:
            outputs = model(**inputs, fused_lm_head=True)
        else:
            outputs = FusedCausalLMOutput(
                log_probs=scores.log_probs,
                entropy=scores.entropies,
                is_top1=scores.is_top1,
                label_mask=inputs["labels"][:, -scores.log_probs.size(1) :] != -100,
            )
        if weights is not None:
            outputs.log_probs = outputs.log_probs * weights
        return outputs

    def _prepare_dataset(self, dataset: Any, processing_class: Any, args: Any, *rest: Any, **kwargs: Any) -> Any:
        with global_then_local_main_first():
            dataset = self.before_preparing(dataset, self._tokenizer, args)
        return super()._prepare_dataset(dataset, processing_class, args, *rest, **kwargs)

    def _set_signature_columns_if_needed(self) -> None:
        super()._set_signature_columns_if_needed()
        self._signature_columns += [name for name in self.kept_columns if name not in self._signature_columns]


class _Calling:
    """A model in all but what calling it does."""

    def __init__(self, model: nn.Module, forward: Callable[..., Any]) -> None:
        self._model, self._forward = model, forward

    def __call__(self, **inputs: Any) -> Any:
        return self._forward(**inputs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)
