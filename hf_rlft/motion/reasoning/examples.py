"""The supervised examples of either task, with or without reasoning."""

import logging
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np
from datasets import Dataset, DatasetDict

from hf_rlft.errors import InputError
from hf_rlft.motion.configs import TEMPLATED, SFTStageConfig
from hf_rlft.motion.data.clips import FRAMES_PER_CODE, iter_features
from hf_rlft.motion.modeling.language import M2T, MIN_CODES, text_token_ids
from hf_rlft.motion.modeling.lm import MotionLM
from hf_rlft.motion.reasoning.records import Record, check_codes, read_records
from hf_rlft.motion.reasoning.templates import describe

logger = logging.getLogger(__name__)

# A draft is the reasoning less some of its sentences, so a model learns to keep what is there and add what is not.
_KEPT_IN_A_DRAFT = 0.7


def supervised_data(policy: MotionLM, data: DatasetDict, config: SFTStageConfig) -> tuple[MotionLM, Dataset, Dataset]:
    """Return the policy with this stage's prompts and grammar, and its training and validation examples."""
    from_file = config.reasoning not in (None, TEMPLATED)
    if from_file:
        train = read_records(Path(str(config.reasoning)), config.task)
        check_codes(train, policy.vqvae)
    else:
        train = [own for start in range(config.crops) for own in _from_clips(policy, data["train"], config, start)]
    held_out = _from_clips(policy, data["validation"], config)

    used = _text_tokens(policy, train + held_out, config)
    layout = config.layout
    if config.text_vocabulary == "seen" and (seen := set().union(*used[: len(train)])):
        layout = replace(layout, text_token_ids=sorted(seen))
        writable = [record for record, own in zip(held_out, used[len(train) :], strict=True) if own <= seen]
        if not writable:
            raise InputError("Every validation caption has a token that training has not. Set `text_vocabulary: all`.")
        if count := len(held_out) - len(writable):
            logger.warning("%d validation captions have unseen tokens, so are left out of `eval_loss`.", count)
        held_out = writable
    inherited = 1.0 if config.task == M2T else policy.guidance_scale
    scale = inherited if config.guidance_scale is None else config.guidance_scale
    policy = replace(policy, prompt_template=config.prompt_template, layout=layout, guidance_scale=scale)

    weights = (config.reasoning_weight, config.answer_weight)
    # A file's reasoning does not cover the validation clips, whose loss is then on the answer alone.
    held_out_weights = (0.0, config.answer_weight) if from_file else weights
    if config.caption_dropout:
        luck = np.random.default_rng([config.seed, 1]).random(len(train))
        train = [
            replace(own, caption="") if draw < config.caption_dropout else own
            for own, draw in zip(train, luck, strict=True)
        ]
    drafts = _drafts(train, config.refinement_share, config.seed)
    return (
        policy,
        _examples(policy, train, drafts, weights),
        _examples(policy, held_out, [""] * len(held_out), held_out_weights),
    )


def training_texts(clips: Dataset, config: SFTStageConfig) -> list[str]:
    """Return the text that a stage will train on, for a new tokenizer to learn its words from."""
    return [caption for own in clips["captions"] for caption in own] + reasoning_texts([clips], config)


def reasoning_texts(splits: Iterable[Dataset], config: SFTStageConfig) -> list[str]:
    if config.reasoning == TEMPLATED:
        return [describe(clip) for clips in splits for clip in iter_features(clips)]
    return [own.reasoning for own in read_records(Path(config.reasoning), config.task)] if config.reasoning else []


def _from_clips(policy: MotionLM, clips: Dataset, config: SFTStageConfig, first_frame: int = 0) -> list[Record]:
    # A clip of the fewest codes has no frame to spare.
    features = [
        clip[first_frame:] if len(clip) > MIN_CODES * FRAMES_PER_CODE else clip for clip in iter_features(clips)
    ]
    reasoning = [describe(clip) if config.reasoning == TEMPLATED else "" for clip in features]
    rows = zip(clips["id"], clips["captions"], policy.vqvae.encode(features), reasoning, strict=True)
    return [Record(f"Clip '{name}'", text, codes, why) for name, captions, codes, why in rows for text in captions]


def _text_tokens(policy: MotionLM, records: list[Record], config: SFTStageConfig) -> list[set[int]]:
    """Return the tokens of the text that each record teaches, and refuse text that the grammar could not write."""
    allowed, used = text_token_ids(policy.tokenizer), [set[int]() for _ in records]
    for part in ["reasoning"] * bool(config.reasoning) + ["caption"] * (config.task == M2T):
        limit = getattr(config, f"max_{part}_length")
        texts = policy.text_tokenizer.ids([getattr(record, part) for record in records], add_special_tokens=False)
        for record, ids, own in zip(records, texts, used, strict=True):
            if len(ids) > limit:
                raise InputError(
                    f"{record.origin}: its {part} takes {len(ids)} tokens. Raise `max_{part}_length` from {limit}."
                )
            if foreign := set(ids) - allowed:
                token = policy.tokenizer.convert_ids_to_tokens(min(foreign))
                raise InputError(f"{record.origin}: its {part} holds {token}, which is not plain text. Remove it.")
            own.update(ids)
    return used


def _drafts(records: list[Record], share: float, seed: int) -> list[str]:
    generator = np.random.default_rng(seed)

    def draft(reasoning: str) -> str:
        sentences = re.split(r"(?<=[.!?])\s+", reasoning)
        return " ".join([own for own in sentences if generator.random() < _KEPT_IN_A_DRAFT] or sentences[:1])

    return [draft(record.reasoning) if generator.random() < share else "" for record in records]


def _examples(policy: MotionLM, records: list[Record], drafts: list[str], weights: tuple[float, float]) -> Dataset:
    # With reasoning every example has weights, since the collator must find them in both splits or in neither.
    regions = weights if policy.layout.max_reasoning_length or weights[1] != 1 else None
    examples = Dataset.from_list(
        [
            policy.example(own.caption, own.codes, own.reasoning, draft, regions)
            for own, draft in zip(records, drafts, strict=True)
        ]
    )
    scores = [record.score for record in records]
    return examples.add_column("sample_weight", scores) if any(score is not None for score in scores) else examples
