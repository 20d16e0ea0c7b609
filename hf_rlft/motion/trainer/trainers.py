"""The five trainers. Their datasets are splits of clips from `load_data`, which each turns into its own examples."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from datasets import Dataset
from peft.utils.other import TrainableTokensWrapper
from torch import nn

from hf_rlft.compat.patching import patched
from hf_rlft.errors import InputError
from hf_rlft.models.pretrained import turn_off_dropout
from hf_rlft.motion import configs, rewards
from hf_rlft.motion.data.clips import Windows, caption_pairs, iter_features
from hf_rlft.motion.data.dataset import with_mirrors
from hf_rlft.motion.evaluation.captions import CaptionJudge
from hf_rlft.motion.evaluation.motions import Judge, measure_vqvae
from hf_rlft.motion.extensions import code_dropout
from hf_rlft.motion.modeling.encoder import ContrastiveEncoder
from hf_rlft.motion.modeling.folder import find_adapter, find_reward_encoder
from hf_rlft.motion.modeling.language import M2T, START, THINK, Request
from hf_rlft.motion.modeling.lm import MotionLM
from hf_rlft.motion.modeling.vqvae import MotionVQVAE
from hf_rlft.motion.trainer.examples import held_out_examples, prompt_dataset, training_examples
from hf_rlft.rewards.cost import Cost
from hf_rlft.runs.keys import HIGHER, LOWER
from hf_rlft.runs.scorers import ScorerKeys
from hf_rlft.trainers.base import BaseTrainer, as_list
from hf_rlft.trainers.grpo import GRPOTrainer
from hf_rlft.trainers.ppo import PPOTrainer
from hf_rlft.trainers.sft import WeightedSFTTrainer
from hf_rlft.trainers.sharding import trained_weights

logger = logging.getLogger(__name__)

_VALIDATION_BATCH_SIZE = 256
# TRL's own evaluation gives the held-out rewards and KL, for which a few prompts are enough.
_HELD_OUT_PROMPTS = 64


class ClipTrainer(BaseTrainer):
    """Takes `Trainer`'s arguments, with splits of clips as its datasets.

    Attributes:
        eval_clips: The split that is being validated on. `eval_dataset` holds the examples made from it.
    """

    def __init__(
        self,
        model: Any,
        args: Any = None,
        *,
        train_dataset: Dataset | None = None,
        eval_dataset: Dataset | None = None,
        **kwargs: Any,
    ) -> None:
        splits = [_checked_clips(clips) for clips in (train_dataset, eval_dataset) if clips is not None]
        self.args, self.eval_clips = self.checked_args(args or self.default_args(splits)), eval_dataset
        self._has_train_clips = train_dataset is not None
        if not splits:
            raise InputError("Give a `train_dataset`, an `eval_dataset` or both. Each is a split from `load_data`.")
        if train_dataset is not None and self.args.mirror:
            train_dataset = with_mirrors(train_dataset)
        given = self.prepare(model, train_dataset) | kwargs
        if eval_dataset is not None:
            given["eval_dataset"] = self.eval_examples(eval_dataset)
        super().__init__(args=self.args, **given)

    def default_args(self, splits: list[Dataset]) -> Any:
        return self.config_class()

    def prepare(self, model: Any, clips: Dataset | None) -> dict[str, Any]:
        """Return the arguments for the base class: at least the `model` that trains and its `train_dataset`."""
        raise NotImplementedError

    def eval_examples(self, clips: Dataset) -> Any:
        raise NotImplementedError

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """Train, as `Trainer.train` does."""
        if not self._has_train_clips:
            raise InputError("This trainer was given no `train_dataset`, so can only evaluate.")
        return super().train(*args, **kwargs)

    def evaluate(self, eval_dataset: Dataset | None = None, *args: Any, **kwargs: Any) -> dict[str, float]:
        """Return the metrics on a split of clips, which is by default the trainer's `eval_dataset`."""
        if eval_dataset is None:
            return super().evaluate(None, *args, **kwargs)
        with patched([(self, "eval_clips", _checked_clips(eval_dataset))]):
            return super().evaluate(self.eval_examples(eval_dataset), *args, **kwargs)


class MotionVQVAETrainer(ClipTrainer):
    """Trains a `MotionVQVAE` on windows of the clips.

    It takes `Trainer`'s arguments, and its datasets are splits from `load_data`. Only `model` and `train_dataset` are
    required, and `args` is a `MotionVQVAETrainingConfig`. Validation also logs `eval_reconstruction_error` and
    `eval_codebook_use`.
    """

    config_class = configs.MotionVQVAETrainingConfig

    def default_args(self, splits: list[Dataset]) -> Any:
        lengths = [len(clip) for clips in splits for clip in iter_features(clips)]
        return self.config_class(window_size=min([self.config_class.window_size, *lengths]))

    def prepare(self, model: MotionVQVAE, clips: Dataset | None) -> dict[str, Any]:
        model.foot_weight = self.args.foot_weight
        if clips is None:
            return {"model": model}
        windows = self._windows(clips, stride=1)
        if short := sum(len(clip) < windows.size for clip in windows.clips):
            logger.warning("vqvae: %d of %d clips are shorter than `window_size`, so are not used.", short, len(clips))
        return {"model": model, "train_dataset": windows}

    def eval_examples(self, clips: Dataset) -> Windows:
        return self._windows(clips, stride=self.args.window_size)

    def measure(self) -> Mapping[str, Any]:
        return measure_vqvae(self.model, list(iter_features(self.eval_clips)))[1]

    def _windows(self, clips: Dataset, stride: int) -> Windows:
        if not (windows := Windows(list(iter_features(clips)), self.args.window_size, stride)):
            raise InputError(f"`window_size` is {windows.size}, but a split has no clip that long. Lower it.")
        return windows


class TextMotionEncoderTrainer(ClipTrainer):
    """Trains a `TextMotionEncoder` on each pair of a caption and its clip.

    It takes `Trainer`'s arguments, and its datasets are splits from `load_data`. Only `model` and `train_dataset` are
    required, and `args` is a `TextMotionEncoderTrainingConfig`. Validation also logs `eval_r_precision_top1`, `top2`
    and `top3`.
    """

    config_class = configs.TextMotionEncoderTrainingConfig

    def prepare(self, model: ContrastiveEncoder, clips: Dataset | None) -> dict[str, Any]:
        return {"model": model, "data_collator": model.collate, "train_dataset": clips and self.eval_examples(clips)}

    def eval_examples(self, clips: Dataset) -> list[tuple[str, Any]]:
        return caption_pairs(clips["captions"], list(iter_features(clips)))

    def measure(self) -> Mapping[str, Any]:
        judge = Judge(self.model, self.eval_clips, 1, self.args.seed, _VALIDATION_BATCH_SIZE)
        return {name: value for name, value in judge.measure([judge.clips]).items() if name.startswith("r_precision")}


class MotionLMTrainer(ClipTrainer):
    """Trains a `MotionLM` in place, and keeps it as `motion_lm`. `model` is the PEFT model inside it.

    Args:
        evaluator: The encoder that measures samples at each validation. By default, the model's, if it has one.
        reward_encoder: The encoder behind the rewards `consistency` and `sides`, likewise. Both are saved with it.
    """

    # What picks the best checkpoint when there is no evaluator, and which way is better.
    plain_metric = ("loss", LOWER)

    def __init__(
        self,
        model: MotionLM,
        args: Any = None,
        *,
        evaluator: ContrastiveEncoder | None = None,
        reward_encoder: ContrastiveEncoder | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(model, MotionLM):
            raise InputError(f"`model` must be a `MotionLM`, but is a {type(model).__name__}. See its `from_clips`.")
        args, self.motion_lm = self.checked_args(args or self.config_class(task=model.layout.task)), model
        model.evaluator = evaluator or model.evaluator or model.saved_evaluator()
        model.reward_encoder = reward_encoder or model.reward_encoder
        model.vqvae.to(args.device)
        model.make_trainable()
        if model.evaluator is not None:
            model.evaluator.to(args.device).eval()
        elif (metric := str(args.metric_for_best_model).removeprefix("eval_")) in configs.SAMPLE_METRICS[args.task]:
            args.metric_for_best_model, args.greater_is_better = self.plain_metric
            logger.warning(
                "`%s` needs an `evaluator`, so `%s` picks the best checkpoint.", metric, self.plain_metric[0]
            )
        super().__init__(model, args, **kwargs | {"processing_class": model.tokenizer})

    def measure(self) -> Mapping[str, Any]:
        model, clips = self.motion_lm, self.eval_clips
        if model.evaluator is None:
            return {}
        if model.layout.task == M2T:
            return CaptionJudge(model.evaluator, clips, 0, _VALIDATION_BATCH_SIZE).measure_model(model, temperature=0.0)
        judge = Judge(model.evaluator, clips, self.args.validation_repeats, 0, _VALIDATION_BATCH_SIZE)
        return judge.measure_model(model, temperature=1.0)

    def save_final_model(self, folder: Path) -> None:
        self.motion_lm.save_pretrained(folder, self.args.should_save, state_dict=trained_weights(self))


class MotionSFTTrainer(MotionLMTrainer, WeightedSFTTrainer):
    """Teaches a `MotionLM` to answer a caption with its clip's codes or, with `task="m2t"`, codes with a caption.

    It takes `Trainer`'s arguments, and its datasets are splits from `load_data`. The model is changed in place, so it
    can go straight to the next trainer. It takes on the prompts, the grammar and the guidance of `args`. To teach
    captioning, first save the text-to-motion model and load it with `MotionLM.from_pretrained`.

    Args:
        model: A `MotionLM`.
        args: A `MotionSFTConfig`.
        evaluator: A trained `TextMotionEncoder`, with which validation measures the model's samples. By default, it is
            the model's own, if it has one. With none, the loss or the reward picks the best checkpoint, and `hf-rlft
            evaluate` refuses the model.
        reward_encoder: Another trained encoder, for the rewards `consistency` and `sides` and for Chain-of-Motion's
            default ranking. Both encoders stay with the model, and are saved in its folder.
    """

    config_class = configs.MotionSFTConfig

    def prepare(self, model: MotionLM, clips: Dataset | None) -> dict[str, Any]:
        # TRL needs a training set even to evaluate.
        examples = self.eval_examples(self.eval_clips) if clips is None else training_examples(model, clips, self.args)
        if self.args.disable_dropout:
            turn_off_dropout(model.lm, but_for="lora_dropout")
        return {"model": model.lm, "train_dataset": examples, "grammar": model.grammar}

    def eval_examples(self, clips: Dataset) -> Dataset:
        return held_out_examples(self.motion_lm, clips, self.args)

    def parameter_groups(self) -> dict[nn.Module, float]:
        rate = self.args.token_learning_rate
        rows = (module for module in self.model.modules() if isinstance(module, TrainableTokensWrapper))
        return super().parameter_groups() | ({} if rate is None else dict.fromkeys(rows, rate))

    def train(self, *args: Any, **kwargs: Any) -> Any:
        def share() -> float:
            return self.args.code_dropout_at(self.state.global_step / max(self.state.max_steps, 1))

        model = self.motion_lm
        opening_id = model.tokenizer.convert_tokens_to_ids(THINK if model.layout.max_reasoning_length else START)
        with code_dropout(model.lm, model.code_ids, share, opening_id):
            return super().train(*args, **kwargs)


class MotionGRPOTrainer(MotionLMTrainer, GRPOTrainer):
    """Improves a `MotionLM` by GRPO, on its samples for the clips' captions or, in captioning, for their codes.

    It takes the arguments of `MotionSFTTrainer` and of our `GRPOTrainer`, and changes the model in place. Unlike in
    MoRL's code, the KL term has a gradient, the ratio is taken against the sampling policy and not the reference, and a
    reward that raises is an error and not a score of 0.

    A reward or a cost with a parameter `motions` gets a `Motion` for each completion, and a batch is decoded once for
    all of them. If you make it a `Reward`, or list its `columns`, name `motions` there. The other columns are `caption`
    and `id`, with `num_codes`, `start_codes` and `end_codes` if `args` has a share of such requests. In captioning they
    are `codes`, `captions` and `id`.

    Args:
        reward_funcs: TRL's reward functions or built-in names. They come after those in `args`, and `reward_weights`
            follows that order. If neither has any, the rewards are `format`, `consistency` and `foot`, or in captioning
            `consistency`. Without a reward encoder they are `format` and `foot`, or `cider`.
        costs: `Cost`s, which come after those in `args`.
    """

    config_class: Any = configs.MotionGRPOConfig
    plain_metric = ("reward", HIGHER)

    def __init__(
        self,
        model: MotionLM,
        args: configs.RLKeys | None = None,
        *,
        reward_funcs: Callable[..., Any] | str | Sequence[Callable[..., Any] | str] | None = None,
        costs: Cost | Sequence[Cost] | None = None,
        **kwargs: Any,
    ) -> None:
        self._given_rewards, self._given_costs = as_list(reward_funcs), as_list(costs)
        super().__init__(model, args, **kwargs)

    def prepare(self, model: MotionLM, clips: Dataset | None) -> dict[str, Any]:
        args = self.args
        if args.task != model.layout.task:
            raise InputError(f"`task` is {args.task}, but the model's is {model.layout.task}. Make them the same.")
        args.check_request_rewards(self._given_rewards)
        args.check_layout(model.layout)
        args.max_completion_length = max(args.max_completion_length, model.grammar.max_length)
        if args.reference_adapter:
            args.reference_adapter = str(find_adapter(args.reference_adapter, args.task))
        self.decoder = rewards.SharedDecoder(model.vqvae)
        # TRL needs a training set even to evaluate.
        clips = self.eval_clips if clips is None else clips
        prompts = prompt_dataset(model, clips, args.rewording_share, args.seed, args)
        return {"model": model.lm, "train_dataset": prompts, "grammar": model.grammar, **self._scorers(model, clips)}

    def _scorers(self, model: MotionLM, clips: Dataset) -> dict[str, Any]:
        args, task = self.args, self.args.task
        has_encoder = model.reward_encoder is not None or find_reward_encoder(model.source)
        defaults = (rewards.DEFAULT_REWARDS if has_encoder else rewards.REWARDS_WITHOUT_ENCODER)[task]
        wanted = [*args.reward_funcs, *self._given_rewards] or defaults
        keys = ScorerKeys([name for name in wanted if isinstance(name, str)], args.reward_options, args.costs)
        # The check wants some reward by name.
        replace(keys, reward_funcs=keys.reward_funcs or defaults).check_scorers(
            rewards.REWARDS[task], rewards.COSTS[task]
        )
        makers = rewards.makers(task, self.decoder, model.require_reward_encoder, clips["captions"])
        named, costs = keys.build_scorers(makers, args.device)
        functions = [named.pop(0) if isinstance(reward, str) else reward for reward in wanted]
        return {"reward_funcs": functions, "costs": costs + self._given_costs}

    def eval_examples(self, clips: Dataset) -> Dataset:
        prompts = prompt_dataset(self.motion_lm, clips, shares=self.args).shuffle(0)
        return prompts.take(min(_HELD_OUT_PROMPTS, len(prompts)))

    def tokenize_prompts(self, prompts: list[Any]) -> list[list[int]]:
        """TRL would tokenize the column `prompt`, and take `<Motion_3>` in a caption for a code."""
        return self.motion_lm.prompt_ids([row.get("codes") or Request.from_row(row) for row in self.rollout_inputs])

    def guard(self, name: str, scorer: Any) -> Any:
        return super().guard(name, self.decoder.serving(scorer))

    def on_scored(self, *args: Any) -> None:
        self.decoder.forget()
        super().on_scored(*args)


class MotionPPOTrainer(MotionGRPOTrainer, PPOTrainer):
    """Improves a `MotionLM` by PPO. It takes the arguments of `MotionGRPOTrainer`, with a `MotionPPOConfig`."""

    config_class = configs.MotionPPOConfig


def _checked_clips(clips: Any) -> Dataset:
    if not (isinstance(clips, Dataset) and {"id", "captions", "features"} <= set(clips.column_names)):
        raise InputError("A dataset must be one split from `load_data`, with the columns id, captions and features.")
    return clips
