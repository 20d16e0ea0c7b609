"""The examples that a `MotionLM` trains on, from clips or from chain-of-thought JSONL.

Each line of such a file has a caption, its motion's codes and the reasoning between them.
"""

import hashlib
import logging
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from datasets import Dataset

from hf_rlft.data.jsonrows import read_json_rows
from hf_rlft.data.storage import FORMAT_VERSION, check_version
from hf_rlft.data.textfiles import plain_phrase
from hf_rlft.errors import InputError, prefixed
from hf_rlft.motion.configs import TEMPLATED, MotionSFTConfig, RLKeys
from hf_rlft.motion.data.clips import FRAMES_PER_CODE, caption_pairs, iter_features
from hf_rlft.motion.data.skeleton import skeleton_for
from hf_rlft.motion.extensions import describe, pick_gap, reword, splice
from hf_rlft.motion.modeling.language import (
    END_CODES,
    M2T,
    MAX_CODES,
    MIN_CODES,
    PLACEHOLDERS,
    START_CODES,
    T2M,
    Layout,
    Request,
    text_token_ids,
)
from hf_rlft.motion.modeling.lm import MotionLM
from hf_rlft.motion.modeling.vqvae import MotionVQVAE
from hf_rlft.runs.processes import track
from hf_rlft.trainers.sft import sample_score

logger = logging.getLogger(__name__)

# A draft is the reasoning less some of its sentences, so a model learns to keep what is there and add what is not.
_KEPT_IN_A_DRAFT = 0.7
# A gap is nearly always asked for with its duration.
_TIMED_GAPS = 0.8
# More would give smoother joins, but teach the model to change action only from a pose that suits.
_SPLICE_TRIES = 3


@dataclass(frozen=True)
class Record:
    """One supervised pair.

    Attributes:
        origin: Where it came from, for errors.
        score: The first that it has of `sample_weight`, `reward` and `advantage`.
        codebook: The `codebook_digest` of the VQ-VAE behind its codes, if it says.
        is_timed: Whether its prompt states its duration.
        start_codes, end_codes: Those before and after its codes, if its prompt gives them.
    """

    origin: str
    caption: str
    codes: list[int]
    reasoning: str = ""
    score: float | None = None
    codebook: str | None = field(default=None, compare=False)
    is_timed: bool = False
    start_codes: Sequence[int] = ()
    end_codes: Sequence[int] = ()


def read_records(path: Path, task: str) -> list[Record]:
    """Read the lines that are for a task, or for no task in particular."""
    records, lines = [], 0
    for origin, row in track(read_json_rows(path), f"Reading {path.name}"):
        lines += 1
        if isinstance(row, InputError):
            raise row
        if not isinstance(row, dict):
            raise InputError(f"{origin}: write a JSON object with `caption` and `motion_tokens`.")
        row = {name.strip().lower(): value for name, value in row.items()}
        check_version(row.get("format_version", 1), origin)
        if (line_task := str(row.get("task") or task).strip().lower()) not in (T2M, M2T):
            raise InputError(f"{origin}: `task` is {row['task']!r:.40}. Write {T2M} or {M2T}, or leave it out.")
        if line_task == task:
            records.append(_record(row, origin))
    if not lines:
        raise InputError(f"{path}: is empty. Write a JSON object with `caption` and `motion_tokens` on each line.")
    if not records:
        raise InputError(f"{path}: no line is for the task {task}. Add some, or change the stage's `task`.")
    if len(records) < lines:
        logger.info("%s: %d of %d lines are for the other task.", path, lines - len(records), lines)
    return records


def check_codes(records: list[Record], vqvae: MotionVQVAE) -> None:
    """Refuse codes of another VQ-VAE, as far as that can be told."""
    digest, size = codebook_digest(vqvae), vqvae.config.codebook_size
    for record in records:
        if record.codebook not in (None, digest) or max(record.codes) >= size:
            raise InputError(
                f"{record.origin}: its codes are not of this model's VQ-VAE, which has {size}. "
                "Set `start_from` to the model that they are of, or make the file again with `hf-rlft annotate`."
            )


def codebook_digest(vqvae: MotionVQVAE) -> str:
    return hashlib.sha256(vqvae.quantizer.codebook.float().cpu().numpy().tobytes()).hexdigest()[:12]


def _record(row: dict[str, Any], origin: str) -> Record:
    caption, reasoning, codes = row.get("caption"), row.get("reasoning") or "", row.get("motion_tokens")
    if not (isinstance(caption, str) and caption.strip() and isinstance(reasoning, str)):
        raise InputError(f"{origin}: `caption` must be some text, and `reasoning` text or absent.")
    if isinstance(codes, str):
        words = codes.replace(",", " ").split()
        codes = [int(word) if word.isdecimal() and len(word) < 10 else word for word in words]
    if not isinstance(codes, list) or not all(type(code) is int and code >= 0 for code in codes):
        raise InputError(f'{origin}: `motion_tokens` must be whole numbers from 0, as [3, 17] or "3 17".')
    if not MIN_CODES <= len(codes) <= MAX_CODES:
        raise InputError(f"{origin}: `motion_tokens` has {len(codes)} codes, but needs {MIN_CODES} to {MAX_CODES}.")
    with prefixed(f"{origin}:"):
        caption, reasoning = plain_phrase(caption, "`caption`"), plain_phrase(reasoning, "`reasoning`")
        score = sample_score({name: value for name, value in row.items() if value != ""})
    return Record(origin, caption, codes, reasoning, None if math.isnan(score) else score, row.get("codebook"))


def training_examples(model: MotionLM, clips: Dataset, config: MotionSFTConfig) -> Dataset:
    """Give the model the config's prompts, grammar and guidance, and return its supervised examples."""
    if config.task == M2T and model.source is None:
        raise InputError("Captioning trains a copy of a saved text-to-motion model. Save that, and load it again.")
    if config.reasoning in (None, TEMPLATED):
        records = [record for start in range(config.crops) for record in _from_clips(model, clips, config, start)]
    else:
        records = read_records(Path(str(config.reasoning)), config.task)
        check_codes(records, model.vqvae)

    seen = set().union(*_text_tokens(model, records, config))
    words = sorted(seen) if seen and config.text_vocabulary == "seen" else None
    # A model that is made in Python may have been given its template already.
    keeps_template = model.source is None and config.prompt_template == PLACEHOLDERS[config.task]
    template = model.prompt_template if keeps_template else config.prompt_template
    seconds_per_code = FRAMES_PER_CODE / skeleton_for(model.vqvae.config.num_features).fps
    layout = config.teach_requests(model.layout, seconds_per_code, max(len(record.codes) for record in records))
    model.set_layout(replace(layout, text_token_ids=words), template)
    inherited = 1.0 if config.task == M2T else model.guidance_scale
    model.guidance_scale = inherited if config.guidance_scale is None else config.guidance_scale

    records = _with_requests(records, model.vqvae.quantizer.codebook.float().cpu().numpy(), config)
    is_dropped = np.random.default_rng([config.seed, 1]).random(len(records)) < config.caption_dropout
    records = [
        replace(record, caption="") if drop else record for record, drop in zip(records, is_dropped, strict=True)
    ]
    drafts = _drafts(records, config.refinement_share, config.seed)
    return _examples(model, records, drafts, (config.reasoning_weight, config.answer_weight))


def held_out_examples(model: MotionLM, clips: Dataset, config: MotionSFTConfig) -> Dataset:
    records = _from_clips(model, clips, config)
    used, seen = _text_tokens(model, records, config), set(model.layout.text_token_ids or ())
    writable = [record for record, tokens in zip(records, used, strict=True) if not seen or tokens <= seen]
    if not writable:
        raise InputError("Every validation caption has a token that training has not. Set `text_vocabulary: all`.")
    if count := len(records) - len(writable):
        logger.warning("%d validation captions have unseen tokens, so are left out of `eval_loss`.", count)
    # A file's reasoning does not cover the validation clips, whose loss is then on the answer alone.
    reasoning_weight = config.reasoning_weight if config.reasoning in (None, TEMPLATED) else 0.0
    return _examples(model, writable, [""] * len(writable), (reasoning_weight, config.answer_weight))


def prompt_dataset(
    model: MotionLM, clips: Dataset, rewording_share: float = 0.0, seed: int = 0, shares: RLKeys | None = None
) -> Dataset:
    """Return an RL prompt for each caption or, under `m2t`, for each clip, with the columns that rewards can read.

    Args:
        shares: Says how many of the prompts have a duration, a start or an end.
    """
    if model.layout.task == M2T:
        rows = zip(clips["id"], clips["captions"], model.vqvae.encode(list(iter_features(clips))), strict=True)
        return Dataset.from_list(
            [{"prompt": model.prompt(codes), "codes": codes, "captions": texts, "id": id} for id, texts, codes in rows]
        )
    generator = np.random.default_rng(seed)
    pairs = [
        (reword(text, generator) if generator.random() < rewording_share else text, clip)
        for text, clip in caption_pairs(clips["captions"], clips["id"])
    ]
    if not (shares and (shares.duration_share or shares.infill_share or shares.continuation_share)):
        return Dataset.from_list([{"prompt": model.prompt(text), "caption": text, "id": clip} for text, clip in pairs])
    if shares.continuation_share and model.layout.max_reasoning_length:
        logger.warning("RL cannot give start codes to a model that reasons, so `continuation_share` is not used.")
    encoded = model.vqvae.encode(list(iter_features(clips)))
    codes = [codes for _, codes in caption_pairs(clips["captions"], encoded)]
    requests = [
        _random_request(model.layout, text, of_clip, encoded[generator.integers(len(encoded))], shares, generator)
        for (text, _), of_clip in zip(pairs, codes, strict=True)
    ]
    return Dataset.from_list(
        [
            {"prompt": model.prompt(request), **asdict(request), "id": clip}
            for request, (_, clip) in zip(requests, pairs, strict=True)
        ]
    )


def _random_request(
    layout: Layout, caption: str, codes: list[int], other: list[int], shares: RLKeys, generator: np.random.Generator
) -> Request:
    """Ask for a clip, for a gap in it, or for it after some codes of another clip."""
    kind, is_timed = generator.random(), generator.random() < shares.duration_share
    # RL samples a completion in one go, and start codes would have to follow the reasoning.
    context = 0 if layout.max_reasoning_length else START_CODES
    if kind < shares.infill_share and len(codes) > MIN_CODES:
        gap = pick_gap(len(codes), generator)
        given = min(context, gap.stop - gap.start - MIN_CODES) if gap.start else 0
        inside = codes[gap]
        return Request(caption, len(inside) - given, inside[:given], codes[gap.stop :][:END_CODES])
    if kind >= 1 - shares.continuation_share and context:
        start_codes = other[: generator.integers(context, len(other) + 1)][-context:]
        num_codes = max(MIN_CODES, min(len(codes), layout.max_clip_codes - context))
        return Request(caption, is_timed * num_codes, start_codes)
    return Request(caption, is_timed * len(codes))


def annotate(model: Path, clips: Dataset) -> list[dict[str, Any]]:
    """Return a line of chain-of-thought JSONL for each caption of the clips, as `hf-rlft annotate` writes it.

    The reasoning is filled in from templates, such as "A person walks forward. They turn left.", and each line says so
    in `label_source`. It covers travel, turns, raised or waving hands and bending, by thresholds on the joints that
    sometimes err. The lines name no task, so they serve both.

    Args:
        model: A model folder, whose VQ-VAE gives the codes.
        clips: A split from `load_data`.
    """
    vqvae, features = MotionVQVAE.from_pretrained(model / "vqvae"), list(iter_features(clips))
    if features[0].shape[1] != vqvae.config.num_features:
        raise InputError(
            f"The clips have {features[0].shape[1]} features, but {model} has {vqvae.config.num_features}."
        )
    marks = {"label_source": "templated", "codebook": codebook_digest(vqvae), "format_version": FORMAT_VERSION}
    rows = zip(clips["id"], clips["captions"], vqvae.encode(features), map(describe, features), strict=True)
    return [
        {"id": name, "caption": caption, "motion_tokens": codes, "reasoning": reasoning, **marks}
        for name, captions, codes, reasoning in rows
        for caption in captions
    ]


def reasoning_texts(splits: Iterable[Dataset], config: MotionSFTConfig) -> list[str]:
    """Return the reasoning that a config trains on, to pass as `extra_texts` to `MotionLM.from_clips`."""
    if config.reasoning == TEMPLATED:
        return [describe(clip) for clips in splits for clip in iter_features(clips)]
    return (
        [record.reasoning for record in read_records(Path(config.reasoning), config.task)] if config.reasoning else []
    )


def _with_requests(records: list[Record], codebook: np.ndarray, config: MotionSFTConfig) -> list[Record]:
    """State some of the records' durations. Add parts of them that lead into what follows, or follow another clip."""
    generator, added = np.random.default_rng([config.seed, 2]), []
    long_enough = [record for record in records if len(record.codes) > MIN_CODES]

    def pick(count: int) -> list[Record]:
        return [long_enough[row] for row in generator.integers(len(long_enough) or 1, size=count)]

    total = len(long_enough) / (1 - config.infill_share - config.continuation_share)
    for record in pick(round(total * config.infill_share)):
        gap = pick_gap(len(record.codes), generator)
        end_codes, is_timed = record.codes[gap.stop :][:END_CODES], generator.random() < _TIMED_GAPS
        added.append(replace(record, codes=record.codes[gap], end_codes=end_codes, is_timed=is_timed))
    for record in pick(round(total * config.continuation_share)):
        start_codes, codes = splice(record.codes, [other.codes for other in pick(_SPLICE_TRIES)], codebook, generator)
        is_timed = generator.random() < config.duration_share
        added.append(replace(record, codes=codes, start_codes=start_codes, is_timed=is_timed))
    return [replace(record, is_timed=generator.random() < config.duration_share) for record in records] + added


def _request(record: Record) -> Request:
    return Request(record.caption, len(record.codes) * record.is_timed, record.start_codes, record.end_codes)


def _from_clips(model: MotionLM, clips: Dataset, config: MotionSFTConfig, first_frame: int = 0) -> list[Record]:
    # A clip of the fewest codes has no frame to spare.
    features = [
        clip[first_frame:] if len(clip) > MIN_CODES * FRAMES_PER_CODE else clip for clip in iter_features(clips)
    ]
    reasoning = [describe(clip) if config.reasoning == TEMPLATED else "" for clip in features]
    rows = zip(clips["id"], clips["captions"], model.vqvae.encode(features), reasoning, strict=True)
    return [Record(f"Clip '{name}'", text, codes, why) for name, captions, codes, why in rows for text in captions]


def _text_tokens(model: MotionLM, records: list[Record], config: MotionSFTConfig) -> list[set[int]]:
    """Return the tokens of the text that each record teaches, and refuse text that the grammar could not write."""
    allowed, used = text_token_ids(model.tokenizer), [set[int]() for _ in records]
    for part in ["reasoning"] * bool(config.reasoning) + ["caption"] * (config.task == M2T):
        limit = getattr(config, f"max_{part}_length")
        texts = model.text_tokenizer.ids([getattr(record, part) for record in records], add_special_tokens=False)
        for record, ids, tokens in zip(records, texts, used, strict=True):
            if len(ids) > limit:
                raise InputError(
                    f"{record.origin}: its {part} takes {len(ids)} tokens. Raise `max_{part}_length` from {limit}."
                )
            if foreign := set(ids) - allowed:
                token = model.tokenizer.convert_ids_to_tokens(min(foreign))
                raise InputError(f"{record.origin}: its {part} holds {token}, which is not plain text. Remove it.")
            tokens.update(ids)
    return used


def _drafts(records: list[Record], share: float, seed: int) -> list[str]:
    generator = np.random.default_rng(seed)

    def draft(reasoning: str) -> str:
        sentences = re.split(r"(?<=[.!?])\s+", reasoning)
        return " ".join([sentence for sentence in sentences if generator.random() < _KEPT_IN_A_DRAFT] or sentences[:1])

    return [draft(record.reasoning) if generator.random() < share else "" for record in records]


def _examples(model: MotionLM, records: list[Record], drafts: list[str], weights: tuple[float, float]) -> Dataset:
    # With reasoning every example has weights, since the collator must find them in both splits or in neither.
    regions = weights if model.layout.max_reasoning_length or weights[1] != 1 else None
    examples = Dataset.from_list(
        [
            model.example(_request(record), record.codes, record.reasoning, draft, regions)
            for record, draft in zip(records, drafts, strict=True)
        ]
    )
    scores = [record.score for record in records]
    return examples.add_column("sample_weight", scores) if any(score is not None for score in scores) else examples
