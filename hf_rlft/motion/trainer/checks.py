"""Refusing at the start what would otherwise fail after some of the stages have trained."""

import re
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import DatasetDict
from transformers import AutoModelForCausalLM

from hf_rlft.data.storage import read_json
from hf_rlft.errors import InputError, prefixed, suggest
from hf_rlft.models.adapters import base_of
from hf_rlft.models.pretrained import lm_config, read_config
from hf_rlft.motion.configs import TEMPLATED, RLKeys, SFTStageConfig, starting_stage
from hf_rlft.motion.data.clips import FRAMES_PER_CODE, iter_features
from hf_rlft.motion.data.skeleton import skeleton_of
from hf_rlft.motion.modeling.folder import EVALUATOR, find_adapter, load_reward_encoder
from hf_rlft.motion.modeling.language import M2T, MAX_CODES, MIN_CODES, T2M, text_tokenizer
from hf_rlft.motion.modeling.lm import MotionLM, check_length, untrained_base
from hf_rlft.motion.modeling.published import import_evaluator, import_vqvae
from hf_rlft.motion.modeling.vqvae import MotionVQVAE
from hf_rlft.motion.pipeline.search import check_chain_rewards
from hf_rlft.motion.rewards import NEED_AN_ENCODER
from hf_rlft.motion.trainer.examples import check_codes, read_records, reasoning_texts
from hf_rlft.rewards.text_models import Entailment, SentenceSimilarity, bertscore_layer, entailment_label
from hf_rlft.runs.folder import find_model
from hf_rlft.tokens.text import UNTRAINED, TextTokenizer, load_tokenizer
from hf_rlft.trainers.configs import check_batch_fills


def check_recipe(data: DatasetDict, settings: dict[str, Any]) -> None:
    """Raise `InputError` for a recipe that could not finish. `hf-rlft run` calls this before its first stage.

    It checks the clips, and loads the tokenizer of every model that the run will use. If one cannot be loaded, the
    error names the recipe key and any library to install.

    Args:
        data: The splits, from `load_data`.
        settings: Each stage's config by the stage's name, and the `EvaluationConfig` under `evaluation`.
    """
    width = skeleton_of(next(iter_features(data["train"]))).num_features
    longest = {split: _check_clips(split, data, width) for split in data}
    vqvae, evaluator, evaluation = settings.get("vqvae"), settings.get("evaluator"), settings["evaluation"]
    if vqvae and vqvae.pretrained:
        _check_width("vqvae.pretrained", import_vqvae(*vqvae.published_paths), width)
    elif vqvae and vqvae.window_size > min(longest["train"], longest["validation"]):
        raise InputError(f"vqvae.window_size: is {vqvae.window_size}, but a split has no clip that long. Lower it.")
    if evaluator and evaluator.pretrained:
        _check_width("evaluator.pretrained", import_evaluator(*evaluator.published_paths), width)

    for name, config in settings.items():
        if text_model := getattr(config, "text_model", None):
            load_tokenizer(text_model, f"{name}.text_model", needs_offsets=True)
            read_config(text_model)

    task, base = T2M, None
    for name, config in settings.items():
        if isinstance(config, SFTStageConfig):
            task, base = config.task, _check_start(name, settings, data, width) or base
            if config.reasoning not in (None, TEMPLATED):
                _check_reasoning_file(name, settings)
            _check_supervised(name, config, data, base)
        elif isinstance(config, RLKeys):
            _check_rl(name, settings, data)

    task = evaluation.task or task
    start, supervised = (
        _start_from(settings),
        [stage for stage in settings.values() if isinstance(stage, SFTStageConfig)],
    )
    layouts = {stage.task: stage.layout for stage in supervised}
    if layouts and task not in layouts:
        if not start:
            raise InputError(f"evaluation.task: no stage trains {task}. Remove the key.")
        layouts[task] = MotionLM.from_pretrained(start, task=task).layout
    is_guided = {evaluation.guidance_scale, *evaluation.tuning_guidance_scales} - {None, 1}
    if is_guided and supervised and not start and not any(stage.caption_dropout for stage in supervised):
        raise InputError(
            "evaluation: guidance needs a model that has met empty captions. Set `sft.caption_dropout: 0.1`."
        )
    if task == M2T and evaluation.bertscore_model:
        load_tokenizer(evaluation.bertscore_model, "evaluation.bertscore_model")
        bertscore_layer(evaluation.bertscore_model, evaluation.bertscore_layer)
    if evaluation.chain_of_motion and layouts:
        check_chain_rewards(evaluation.chain_rewards, layouts[task])
        if "coherence" in evaluation.chain_rewards:
            load_tokenizer(Entailment.DEFAULT, "evaluation.chain_rewards.coherence")
        if not evaluation.chain_rewards or evaluation.chain_rewards.keys() & NEED_AN_ENCODER:
            _check_reward_encoder(settings)


def _check_reasoning_file(name: str, settings: dict[str, Any]) -> None:
    """Codes mean something only under the VQ-VAE that made them, so that must exist already."""
    config, trained = settings[name], Path(settings[name].output_dir).parent / "vqvae/final"
    records = read_records(Path(config.reasoning), config.task)
    if start := _start_from(settings):
        vqvae = MotionVQVAE.from_pretrained(start / "vqvae")
    elif settings["vqvae"].pretrained:
        vqvae = import_vqvae(*settings["vqvae"].published_paths)
    elif trained.exists():
        vqvae = MotionVQVAE.from_pretrained(trained)
    else:
        raise InputError(
            f"{name}.reasoning: the file's codes cannot be of a VQ-VAE that is yet to be trained. "
            f"Name the one that they are of, with `vqvae.pretrained` or `{name}.start_from`."
        )
    check_codes(records, vqvae)


def _check_start(name: str, settings: dict[str, Any], data: DatasetDict, width: int) -> tuple[Any, Any] | None:
    """Check what an SFT stage starts from. Return the LM's config and tokenizer, unless they are an earlier stage's."""
    config, earlier = settings[name], starting_stage(name, settings)
    of_adapter = [] if config.new_adapter else ["lora_r", "lora_alpha", "lora_dropout", "lora_target_modules"]
    for setting in (
        ["model_name_or_path", "num_hidden_layers", "dtype", *of_adapter] if config.start_from or earlier else []
    ):
        if getattr(config, setting) != getattr(SFTStageConfig, setting):
            fix = "Remove it, or set `new_adapter`" if setting in of_adapter else "Remove it"
            raise InputError(f"{name}.{setting}: the model that this stage goes on from has its own. {fix}.")
    if config.start_from:
        for unused in {"vqvae", "evaluator", earlier} & settings.keys():
            raise InputError(
                f"{name}.start_from: that model stands in for the stage '{unused}'. Remove one of the two."
            )
        saved = find_model(config.start_from)
        if saved.system != "motion":
            raise InputError(f"{name}.start_from: {config.start_from} is a {saved.system} model. Name a motion model.")
        _check_width(f"{name}.start_from", MotionVQVAE.from_pretrained(saved.folder / "vqvae"), width)
        _check_text_model(f"{name}.start_from", saved.folder / EVALUATOR)
        return read_config(base_of(saved.folder)), load_tokenizer(saved.folder, f"{name}.start_from")
    if config.task == M2T and (name != "sft" or not earlier):
        raise InputError(
            f"{name}.task: {M2T} starts from a text-to-motion model. Train it in the stage `sft`, after a stage "
            "`t2m_sft` or with `start_from`."
        )
    if earlier:
        return None
    if config.model_name_or_path != UNTRAINED:
        base_config = lm_config(config.model_name_or_path, config.num_hidden_layers)
        return base_config, load_tokenizer(config.model_name_or_path, f"{name}.model_name_or_path")
    clips = data["train"]
    base, tokenizer = untrained_base([*chain.from_iterable(clips["captions"]), *reasoning_texts([clips], config)])
    return base.config, tokenizer


def _check_text_model(setting: str, encoder: Path) -> None:
    """A saved encoder names the sentence model that reads its captions, if it has one."""
    if text_model := read_json(encoder / "config.json").get("text_model"):
        load_tokenizer(text_model, setting, needs_offsets=True)


def _check_supervised(name: str, config: SFTStageConfig, data: DatasetDict, base: Any) -> None:
    model_config, tokenizer = base[0], text_tokenizer(base[1])
    if config.lora_target_modules != "all-linear":
        check_target_modules(model_config, config.lora_target_modules)
    if config.reasoning:
        _check_tokens(
            name, "reasoning", reasoning_texts([data["train"], data["validation"]], config), config, tokenizer
        )
    captions = [caption for clips in data.values() for texts in clips["captions"] for caption in texts]
    if config.task == T2M:
        prompts = tokenizer.ids(
            [config.layout.prompt(config.prompt_template, text, "", tokenizer.markup) for text in captions]
        )
        length, caption = max(zip(map(len, prompts), captions, strict=True))
        check_length(caption, length, model_config, config.layout)
        return
    captions = [caption for split in ("train", "validation") for texts in data[split]["captions"] for caption in texts]
    _check_tokens(name, "caption", captions, config, tokenizer)


def _check_tokens(name: str, part: str, texts: list[str], config: SFTStageConfig, tokenizer: TextTokenizer) -> None:
    length, text = max(zip(map(len, tokenizer.ids(texts, add_special_tokens=False)), texts, strict=True))
    if length > getattr(config, f"max_{part}_length"):
        raise InputError(f"{name}.max_{part}_length: '{text[:60]}…' takes {length} tokens. Raise it to that.")


def _check_rl(name: str, settings: dict[str, Any], data: DatasetDict) -> None:
    config, earlier = settings[name], starting_stage(name, settings)
    sft = settings[str(earlier)]
    if config.task != sft.task:
        raise InputError(f"{name}.task: is {config.task}, but that of '{earlier}' is {sft.task}. Make them the same.")
    if not (sft.start_from or starting_stage(str(earlier), settings)):
        with prefixed(f"{name}:"):
            config.check_layout(sft.teach_requests(sft.layout, 1.0, MAX_CODES))
    clips = data["train"]
    found, what = (len(clips), "clips") if config.task == M2T else (sum(map(len, clips["captions"])), "captions")
    with prefixed(f"{name}:"):
        check_batch_fills(config, found, what)
    if config.reference_adapter:
        find_adapter(config.reference_adapter, config.task)
    for reward, options in config.scorer_options():
        key = f"{name}.reward_options.{reward}.model"
        if reward in NEED_AN_ENCODER:
            _check_reward_encoder(settings)
        elif reward == "semantic":
            load_tokenizer(options.model or SentenceSimilarity.DEFAULT, key)
            read_config(options.model or SentenceSimilarity.DEFAULT)
        elif reward == "coherence":
            if not sft.reasoning:
                raise InputError(f"{name}: the reward 'coherence' judges reasoning. Set `{earlier}.reasoning`.")
            load_tokenizer(options.model or Entailment.DEFAULT, key)
            entailment_label(options.model or Entailment.DEFAULT)


def _check_reward_encoder(settings: dict[str, Any]) -> None:
    if "reward_encoder" not in settings:
        load_reward_encoder(_start_from(settings))


def _start_from(settings: dict[str, Any]) -> Path | None:
    """Return the folder of the model from elsewhere that a recipe goes on from, if it names one."""
    names = (getattr(config, "start_from", None) for config in settings.values())
    return next((find_model(name).folder for name in names if name), None)


def check_target_modules(config: Any, targets: list[str] | str) -> None:
    """Refuse a LoRA target that names no layer of a model with this config."""
    with torch.device("meta"):
        names = [name for name, _ in AutoModelForCausalLM.from_config(config).named_modules()]
    if isinstance(targets, str):
        with suppress(re.error):
            if any(re.fullmatch(targets, name) for name in names):
                return
        raise InputError(f"lora_target_modules: the pattern '{targets}' fits no layer. For names, write [{targets}].")
    for target in targets:
        if not any(f".{name}".endswith(f".{target}") for name in names):
            choices = {name.rpartition(".")[2] for name in names}
            raise InputError(
                f"lora_target_modules: the model has no layer '{target}'. {suggest(target, sorted(choices))}"
            )


def _check_width(setting: str, model: Any, width: int) -> None:
    if model.config.num_features != width:
        raise InputError(
            f"{setting}: that model reads {model.config.num_features} features a frame, but the clips have {width}. "
            "HumanML3D has 263 and KIT-ML has 251: use a model and data of one skeleton."
        )


def _check_clips(split: str, data: DatasetDict, width: int) -> int:
    """Check clips that may not have come through our reader, and return the longest one's length."""
    clips, longest = data[split], 0
    if len(clips) < 2:
        raise InputError(f"The '{split}' split needs 2 clips or more, but has {len(clips)}.")
    for name, captions, features in zip(clips["id"], clips["captions"], iter_features(clips), strict=True):
        fits = features.shape[1:] == (width,) and MIN_CODES <= len(features) // FRAMES_PER_CODE <= MAX_CODES
        if not (fits and captions and np.isfinite(features).all()):
            raise InputError(
                f"Clip '{name}' of '{split}' needs a caption, and {MIN_CODES * FRAMES_PER_CODE} to "
                f"{MAX_CODES * FRAMES_PER_CODE} frames of {width} features with no NaN. It has {len(captions)} "
                f"captions and the shape {features.shape}. Make the data with `hf-rlft prepare`."
            )
        longest = max(longest, len(features))
    return longest
