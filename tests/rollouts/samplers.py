"""Each path's sampler, from lists of ids and back."""

from hf_rlft.data.batches import RolloutBatch
from hf_rlft.rollouts import plain, sampling


def as_batch(prompts, pad_token_id=0):
    return RolloutBatch.from_prompts(prompts, "cpu", pad_token_id)


def _on_lists(sample):
    def sample_lists(model, prompts, grammar, settings, *args, **kwargs):
        return sample(model, as_batch(prompts, settings.pad_token_id), grammar, settings, *args, **kwargs).completions()

    return sample_lists


def _sample_fast(lm, prompts, grammar, settings, seed, fold_adapters=False, **kwargs):
    return sampling.Sampler(lm, grammar, fold_adapters).sample(prompts, settings, seed, **kwargs)


sample_fast, sample_plain = _on_lists(_sample_fast), _on_lists(plain.sample)
