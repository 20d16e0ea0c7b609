"""Finding out whether the fast path gives a model's own results."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from accelerate.utils import is_compiled_module
from peft import PeftModel
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_rlft.compat.patching import without_dropout
from hf_rlft.compat.sharding import is_sharded
from hf_rlft.data.batches import RolloutBatch
from hf_rlft.rollouts import plain, scoring
from hf_rlft.rollouts.attention import Unsupported
from hf_rlft.rollouts.backbone import is_rotary, rope_limit
from hf_rlft.rollouts.head import Head, score_logits
from hf_rlft.rollouts.mixers import MISFITS
from hf_rlft.rollouts.sampling import Sampler
from hf_rlft.rollouts.scoring import Sharing
from hf_rlft.rollouts.settings import ScoringSettings
from hf_rlft.tokens.grammar import Grammar

_TOKENWISE_ADAPTERS = ("LORA", "IA3", "TRAINABLE_TOKENS")
_PROBE_TOKENS = 6
_STAYS_SHARDED = "the weights stay sharded"
# The mean error in a log-probability that passes: this in fp32, and else this many times the model's rounding noise.
_FP32_ALLOWANCE, _NOISE_MULTIPLE = 2e-4, 4


def causal_lm(model: nn.Module) -> PreTrainedModel:
    """Return the transformers model inside the wrappers of PEFT and `torch.compile`, if there are any."""
    model = next(model.children()) if is_compiled_module(model) else model
    return model.get_base_model() if isinstance(model, PeftModel) else model


def structural_obstacle(model: nn.Module) -> str | None:
    """Say what rules out the fast path without running it.

    These are the things that a numerical check can miss: they may show only on long rows, on other batches, or once an
    adapter has moved from zero.
    """
    lm = causal_lm(model)
    if not isinstance(lm, PreTrainedModel) or lm.get_output_embeddings() is None:
        return "the model is not a language model of transformers"
    if getattr(lm, "is_loaded_in_8bit", False):
        return "8-bit layers round differently for each batch"
    if len({parameter.device for parameter in lm.parameters()}) > 1 or lm.device.type == "meta":
        return "the model is spread over several devices"
    for config in getattr(model, "peft_config", {}).values():
        reads_context = getattr(config, "alora_invocation_tokens", None) or getattr(config, "arrow_config", None)
        if config.peft_type not in _TOKENWISE_ADAPTERS or reads_context:
            return f"this {config.peft_type.value} adapter is not known to treat each token alone"
    return None


def probe_rows(batch: RolloutBatch, grammar: Grammar | None, limit: int | None = None) -> RolloutBatch:
    """Make a small batch with what can go wrong in it: a shared prompt, padding, and completions of two lengths."""
    lengths = batch.prompt_mask.sum(dim=1)
    longest, shortest = (
        batch.prompt_ids[row, -int(lengths[row]) :].tolist() for row in (lengths.argmax(), lengths.argmin())
    )
    generator = torch.Generator().manual_seed(0)
    tokens = longest if grammar is None or grammar.token_ids is None else grammar.token_ids.tolist()
    completions = [
        [tokens[place] for place in torch.randint(len(tokens), (length,), generator=generator)]
        for length in (_PROBE_TOKENS, _PROBE_TOKENS, _PROBE_TOKENS // 2)
    ]
    # Room for the completions is taken from the prompts, which may be as long as the model allows.
    longest, shortest = (prompt[: max(len(prompt) - _PROBE_TOKENS, _PROBE_TOKENS)] for prompt in (longest, shortest))
    if limit is not None:
        # Past it, decoding rotates each key by other frequencies than one whole pass does.
        longest, shortest = (prompt[: max(1, limit - _PROBE_TOKENS)] for prompt in (longest, shortest))
    return RolloutBatch.from_lists(
        [longest, longest, shortest[: max(1, len(shortest) - 1)]], completions, lengths.device
    )


class Verdict(NamedTuple):
    """Why each job is wrong on the fast path, or `None`.

    Attributes:
        general: The jobs that are right all the same, in the more general way that leaves attention to the model.
    """

    sampling: str | None
    scoring: str | None
    sharing: Sharing = Sharing()
    general: tuple[str, ...] = ()


class SelfCheck:
    """Runs both paths on a few rows made from a batch's prompts, with no grammar, whose forced tokens show nothing."""

    def __init__(self, model: nn.Module, batch: RolloutBatch, sampler: Sampler) -> None:
        self.model, self.lm, self.sampler = model, sampler.lm, replace(sampler, dtype=None, grammar=None)
        self.rows = probe_rows(batch, sampler.grammar, rope_limit(self.lm)[0])

    @torch.no_grad()
    def run(self) -> Verdict:
        try:
            with without_dropout(self.model):
                return self._compare()
        except (Unsupported, *MISFITS) as failure:
            return Verdict(_explain(failure), _explain(failure))
        finally:
            # Or autocast would reuse these casts of the weights, which have no gradient, in the update.
            torch.clear_autocast_cache()

    def _compare(self) -> Verdict:
        expected, as_trl_scores = self._plain(False), self._plain(True)
        allowance = max(_FP32_ALLOWANCE, _NOISE_MULTIPLE * self._rounding_noise(expected))

        def judge(run: Callable[[], Tensor], expected: Tensor) -> str | None:
            try:
                error = self._error(run(), expected)
            except (Unsupported, *MISFITS) as failure:
                return _explain(failure)
            return None if error <= allowance else f"its log-probabilities are off by {error:.2g}, past {allowance:.2g}"

        # Known from the structure where it can be, since rounding might decide otherwise in a resumed run.
        sharing = Sharing("skips" if torch.equal(expected, as_trl_scores) else "counts")
        if is_rotary(self.lm) and not judge(lambda: expected, as_trl_scores):
            sharing = Sharing("either")

        def judge_scoring(sharing: Sharing) -> str | None:
            unshifted = judge(partial(self._fast, False, sharing), expected)
            return unshifted or judge(partial(self._fast, True, sharing), as_trl_scores)

        # Rows end at other times on each process, and so would their passes.
        decoding = _STAYS_SHARDED if is_sharded(self.lm) else judge(partial(self._decoded, False), expected)
        verdict = Verdict(decoding, judge_scoring(sharing), sharing)
        if self.lm.config.is_encoder_decoder:
            return verdict
        if verdict.sampling not in (None, _STAYS_SHARDED) and not judge(partial(self._decoded, True), expected):
            verdict = verdict._replace(general=("sampling",))
        # Whole rows would each pick their rotary frequencies by another length than the batch's.
        sharing = replace(sharing, needs_whole_rows=True)
        if verdict.scoring and rope_limit(self.lm)[0] is None and not judge_scoring(sharing):
            verdict = verdict._replace(general=(*verdict.general, "scoring"), sharing=sharing)
        return verdict

    def _rounding_noise(self, expected: Tensor) -> float:
        """Return how far the model's own results move when its embeddings move by one rounding, if not in fp32."""
        dtypes = {weight.dtype for weight in self.lm.parameters() if weight.is_floating_point()}
        dtypes |= {getattr(module, "compute_dtype", None) or torch.float32 for module in self.lm.modules()}
        if torch.is_autocast_enabled(self.lm.device.type):
            dtypes.add(torch.get_autocast_dtype(self.lm.device.type))
        step = max(torch.finfo(dtype).eps for dtype in dtypes)
        if self.lm.device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32":
            step = max(step, torch.finfo(torch.float16).eps)
        if step <= torch.finfo(torch.float32).eps:
            return 0.0
        generator = torch.Generator().manual_seed(0)

        def nudge(module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
            signs = torch.randint(-1, 2, output.shape, generator=generator).to(output)
            return output + output * signs * step

        with self.lm.get_decoder().get_input_embeddings().register_forward_hook(nudge):
            return max(self._error(self._plain(False), expected) for _ in range(2))

    def _error(self, found: Tensor, expected: Tensor) -> float:
        return float((found - expected)[self.rows.completion_mask].abs().mean())

    def _plain(self, count_padding: bool) -> Tensor:
        settings = ScoringSettings(count_padding=count_padding)
        return plain.score(self.model, self.rows, None, settings).log_probs

    def _fast(self, count_padding: bool, sharing: Sharing) -> Tensor:
        how = None, ScoringSettings(count_padding=count_padding), self.sampler.head_in_fp32
        return scoring.score(self.model, self.lm, self.rows, *how, sharing).log_probs

    def _decoded(self, uses_own_cache: bool) -> Tensor:
        ids, head, steps = self.rows.completion_ids, Head(self.lm, None, self.sampler.head_in_fp32), []
        sampler = replace(self.sampler, uses_own_cache=uses_own_cache, capture=None)
        with sampler.decoding(self.rows, head, ids.size(1)) as (decoder, _, hidden):
            for step in range(ids.size(1)):
                hidden = decoder.step(ids[:, step - 1]) if step else hidden
                steps.append(score_logits(head.logits(hidden), ids[:, step])[0].log_probs)
        return torch.stack(steps, dim=1)


def _explain(failure: Exception) -> str:
    if isinstance(failure, torch.OutOfMemoryError):
        raise failure
    if isinstance(failure, Unsupported):
        return str(failure)
    return f"it fails on this model with {type(failure).__name__}: {failure}"
