"""Learning from human dialogs, and then by REINFORCE on the rounds that the bots play after the human ones."""

import logging
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import gather_object
from datasets import Dataset, DatasetDict
from torch import Tensor, nn
from torch.nn import functional
from transformers import TrainerCallback

from hf_rlft.data.storage import read_json, write_json
from hf_rlft.dialog import rewards
from hf_rlft.dialog.configs import BotKeys, DialogRLConfig, DialogSFTConfig, GameKeys
from hf_rlft.dialog.data.dataset import RegionSettings, check_splits, mean_region, real_regions
from hf_rlft.dialog.data.tokens import (
    ANSWERER,
    BOTS,
    PADDING,
    QUESTIONER,
    Corpus,
    Dialog,
    Layout,
    collate_dialogs,
    count_rounds,
    first_rounds,
    pad,
    unpad,
)
from hf_rlft.dialog.evaluation.games import measure_repeats, questions_of, ranks_by_round, self_play
from hf_rlft.dialog.evaluation.results import guess_from_captions
from hf_rlft.dialog.extensions.counting import with_counting_rounds
from hf_rlft.dialog.extensions.lookahead import lookahead_rewards
from hf_rlft.dialog.extensions.ranking_head import Distractors
from hf_rlft.dialog.extensions.similar_images import SimilarImages
from hf_rlft.dialog.extensions.word_head import LatestGames
from hf_rlft.dialog.modeling.bots import DialogBots, DialogBotsOutput
from hf_rlft.dialog.modeling.language_model import pretrained_lm_config
from hf_rlft.dialog.modeling.play import play
from hf_rlft.errors import InputError
from hf_rlft.models.pretrained import turn_off_dropout
from hf_rlft.objectives.advantages import constrained_advantages
from hf_rlft.rewards.cost import Cost
from hf_rlft.runs.results import RATE, Measure
from hf_rlft.tokens.text import UNTRAINED, load_tokenizer
from hf_rlft.trainers.base import BaseTrainer, gather
from hf_rlft.trainers.multipliers import Multipliers

logger = logging.getLogger(__name__)

Batch = dict[str, Any]
_HUBER_DELTA = 0.1
_STATE = "self_play.json"


class DialogSFTTrainer(BaseTrainer):
    """Teaches both bots to speak as people do, and the questioner to guess the image.

    The arguments are those of `Trainer`, and the datasets are splits from `load_data`. Each bot has its own learning
    rate, decay and clipping in the one optimiser. An evaluation also plays a greedy game about each image.

    Attributes:
        bot_keys: Each bot's settings, by its number.
    """

    def __init__(
        self,
        model: DialogBots,
        args: GameKeys | None = None,
        data_collator: Callable[..., Batch] | None = None,
        train_dataset: Dataset | None = None,
        eval_dataset: Dataset | None = None,
        callbacks: list[TrainerCallback] | None = None,
        **kwargs: Any,
    ) -> None:
        keys: Any = args or DialogSFTConfig()
        if model.vocabulary is None:
            raise InputError("These bots have no vocabulary. Make them with `DialogBots.from_dataset`.")
        corpus, self._distractors, self.bot_keys = None, None, keys.bots()
        if train_dataset is not None:
            corpus = Corpus(with_counting_rounds(train_dataset, keys.counting_rounds, keys.seed), model.vocabulary)
            corpus.settings.require_same(RegionSettings(**model.config.regions), "The data", "the model")
            if model.config.ranking_head:
                self._distractors = Distractors(corpus.dialogs, model.answerer.sight.words.weight)

        self._bots = dict(zip((model.questioner, model.answerer), self.bot_keys, strict=True))
        model.requires_grad_(True)
        for bot, bot_keys in self._bots.items():
            bot.requires_grad_(bot_keys.learning_rate > 0)
            if bot_keys.freeze_lm and "lm" in bot:
                bot.lm.requires_grad_(False)
        kwargs["callbacks"] = [*(callbacks or []), _ClipEachBot(self._bots)]
        super().__init__(model, keys, data_collator or collate_dialogs, corpus, eval_dataset, **kwargs)
        if keys.freeze_feature_head:
            model.questioner.head.requires_grad_(False)
        elif model.reads_words and corpus is not None:
            self.train_word_head(corpus)

    def train_word_head(self, corpus: Corpus) -> None:
        """A `words` head takes no gradient, and is solved for before the first step."""
        self.model.questioner.head.fit(corpus.dialogs, corpus.targets, self.model.config.word_penalties)

    def prepare_batch(self, batch: Batch, step: int) -> Batch:
        """Add all that is sampled to a collated batch, so that `compute_loss` samples nothing."""
        if self._distractors is None:
            return batch
        seeds = [(1, *seed) for seed in self._seeds(batch, step)]
        return batch | {"options": self._distractors.draw(unpad(batch["tokens"]), seeds, self.args.device)}

    def _seeds(self, batch: Batch, step: int) -> list[tuple[int, int, int]]:
        """Return what each dialog's randomness follows from, which is the same on any number of processes."""
        return [(self.args.seed, step, place) for place in batch["places"].tolist()]

    def training_step(self, model: nn.Module, inputs: Batch, *args: Any, **kwargs: Any) -> Tensor:
        return super().training_step(model.train(), self.prepare_batch(inputs, self.state.global_step), *args, **kwargs)

    @torch.no_grad()
    def prediction_step(self, model: nn.Module, inputs: Batch, *args: Any, **kwargs: Any) -> Any:
        return self.compute_loss(model, self.prepare_batch(inputs, 0)) if self.validates_loss else None, None, None

    def compute_loss(self, model: nn.Module, inputs: Batch, return_outputs: bool = False, **kwargs: Any) -> Any:
        options = inputs.get("options")
        output = model(inputs["tokens"], inputs["regions"], options=options and options.tokens)
        loss = self.supervised_loss(output, inputs, output.layout.rounds)
        return (loss, output) if return_outputs else loss

    def supervised_loss(self, output: DialogBotsOutput, inputs: Batch, human: Tensor) -> Tensor:
        """Return the mean over dialogs of the sum over rounds, divided by the rounds of a game.

        Args:
            human: Shape `(B, T)`: the rounds whose words are to be imitated.
        """
        args, bots, rounds = self.args, self.model, output.layout.rounds
        guesses, cross_entropies = output.guesses, -output.layout.by_turn(output.log_probs)
        if args.feature_dropout and bots.training and not bots.reads_words:
            guesses = bots.questioner.head(functional.dropout(output.states, args.feature_dropout))
        errors = rewards.feature_errors(guesses, mean_region(inputs["regions"]))
        terms = {
            "question_loss": (args.question_weight, cross_entropies[:, 1::2][human]),
            "answer_loss": (1.0, cross_entropies[:, 2::2][human]),
            "feature_error": (args.feature_weight, torch.cat([errors[:, 0], errors[:, 1:][rounds]])),
            "cosine_penalty": (args.cosine_penalty, cosine_penalty(output.states)[rounds]),
            "huber_penalty": (args.huber_penalty, huber_penalty(output.states)[rounds]),
        }
        if "options" in inputs:
            terms["ranking_loss"] = (1.0, inputs["options"].losses(output.queries, output.option_vectors))
        if bots.training:
            self.record_metrics(**{name: values for name, (_, values) in terms.items()})
        total = torch.stack([weight * values.sum() for weight, values in terms.values()]).sum()
        return total / (len(errors) * bots.config.rounds)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        split = self.eval_split(eval_dataset)
        self._validation = Corpus(split.take(min(self.args.validation_examples, len(split))), self.model.vocabulary)
        return super().get_eval_dataloader(self._validation)

    def measure(self) -> dict[str, Measure]:
        bots, batch_size = self.model, self.args.eval_batch_size
        games = self_play(bots, self._validation, batch_size)
        ranks = ranks_by_round(bots, games, self._validation.targets, batch_size)
        return {"percentile_rank": Measure.mean(ranks[:, -1], RATE), **measure_repeats(questions_of(bots, games))}

    def parameter_groups(self) -> dict[nn.Module, float]:
        return {bot: keys.learning_rate for bot, keys in self._bots.items()}

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        is_new = self.lr_scheduler is None
        scheduler = super().create_scheduler(num_training_steps, optimizer)
        for bot, keys in self._bots.items() if is_new else ():
            for number, group in enumerate(scheduler.optimizer.param_groups):
                if keys.learning_rate_decay < 1 and set(group["params"]) <= set(bot.parameters()):
                    scheduler.lr_lambdas[number] = _decayed(scheduler.lr_lambdas[number], keys)
        return scheduler


class DialogRLTrainer(DialogSFTTrainer):
    """Lets the bots finish each human dialog, and rewards every round that they play. The supervised losses go on.

    It takes `Trainer`'s arguments. With your own `optimizers`, the bots' separate learning rates do not apply.

    It follows the paper where the published code departs from it. Informativity pays only for a region that no earlier
    round marked. Each bot's rewards have their own keys, and each baseline follows its bot's whole reward. A guess
    follows the last round, so that round is paid too. Padded regions change no reward, and dropout never reaches one.
    Choosing to stop is reinforced, lookahead scores its completions, and the two penalties are in the loss. The data is
    shuffled, and resuming keeps the baselines and the curriculum.

    Args:
        costs: Limits on the questions, beside those that `args.costs` names.

    Attributes:
        baselines: Each bot's running mean reward, by its number.
    """

    validates_loss = False

    def __init__(
        self,
        model: DialogBots,
        args: DialogRLConfig | None = None,
        *others: Any,
        optimizers: tuple[Any, Any] = (None, None),
        costs: Sequence[Cost] = (),
        **kwargs: Any,
    ) -> None:
        args = args or DialogRLConfig(most_human_rounds=min(DialogRLConfig.most_human_rounds, model.config.rounds - 1))
        _require_self_play(args, model.config.rounds)
        if model.lm is not None:
            model.part_lms()
            # A user's optimiser was made before the answerer had its copy.
            copies = dict(zip(model.questioner.lm.parameters(), model.answerer.lm.parameters(), strict=True))
            for group in optimizers[0].param_groups if optimizers[0] else []:
                group["params"] += [copies[weight] for weight in group["params"] if weight in copies]
        # The policy that is trained must be the one that played.
        turn_off_dropout(model)
        self.baselines, self.multipliers = [0.0, 0.0], Multipliers([*args.question_costs(), *costs])
        self.latest_games: LatestGames | None = None
        super().__init__(model, args, *others, optimizers=optimizers, **kwargs)
        self._similar = None
        if (corpus := self.train_dataset) and any(keys.information_coef for keys in self.bot_keys):
            self._similar = SimilarImages(guess_from_captions(corpus.rows, corpus.rows["caption"]), corpus.targets)
        human = self.train_dataset.dialogs if self.train_dataset and self.multipliers.costs else []
        self._asked = rewards.count_questions(model.vocabulary, human)

    def train_word_head(self, corpus: Corpus) -> None:
        self.latest_games = LatestGames(corpus)
        self.add_callback(self.latest_games)

    @property
    def curriculum_place(self) -> int:
        """It follows from the trainer's state, so resumes with that."""
        steps = self.args.curriculum_steps
        return self.state.global_step // steps if steps else int(self.state.epoch or 0)

    @property
    def temperature(self) -> float:
        """Warm samples find the good questions, and cool ones show the repeats that greedy games will have."""
        first, progress = self.args.temperature, self.state.global_step / max(self.state.max_steps - 1, 1)
        return first + ((self.args.final_temperature or first) - first) * min(progress, 1)

    @property
    def human_rounds(self) -> int:
        """It counts down from `most_human_rounds` to `fewest_human_rounds`, and then starts again."""
        most, fewest = self.args.most_human_rounds, self.args.fewest_human_rounds
        return most - self.curriculum_place % (most - fewest + 1)

    @torch.no_grad()
    def prepare_batch(self, batch: Batch, step: int) -> Batch:
        """Play each dialog on from its human rounds, and give every token of the games its advantage."""
        bots, args, regions, seeds = self.model, self.args, batch["regions"], self._seeds(batch, step)
        starts, games = self.play_games(batch, step)
        batch = super().prepare_batch(batch | {"tokens": pad(starts, args.device)}, step)

        tokens, given = pad(games, args.device), torch.tensor(list(map(count_rounds, starts)), device=args.device)
        layout, played = Layout(tokens), torch.arange(bots.config.rounds, device=args.device) >= given[:, None]
        parts = self._rewards(tokens, layout, regions, batch["places"])
        by_turn = functional.pad(self._advantages(parts, games, played).flatten(1), (1, 0))
        advantages = by_turn.gather(1, layout.turns)
        if args.lookahead:
            # An answer's marker finishes it, so keeps the reward that the round really got.
            words = (layout.turns > 2 * given[:, None]) & (layout.turns % 2 == 0) & (tokens > ANSWERER)
            drops = lookahead_rewards(self.play_on, games, regions, words.nonzero().tolist(), args.lookahead, seeds)
            actual = parts["task"].gather(1, (layout.turns // 2 - 1).clamp(min=0))[words]
            keys = self.bot_keys[ANSWERER]
            advantages[words] += keys.policy_weight * keys.task_coef * (args.task_weight * drops - actual)
        return batch | {"tokens": tokens, "human_rounds": given, "advantages": advantages}

    def play_games(self, batch: Batch, step: int) -> tuple[list[Dialog], list[Dialog]]:
        """Return each dialog's human rounds, and the game that the bots made of them."""
        starts, turns = (
            [first_rounds(x, self.human_rounds) for x in unpad(batch["tokens"])],
            2 * self.model.config.rounds,
        )
        is_greedy = self.args.greedy_from_step is not None and step >= self.args.greedy_from_step and step % 2 == 1
        seeds = None if is_greedy else self._seeds(batch, step)
        games = play(self.model, starts, batch["regions"], turns, seeds, self.temperature)
        if self.latest_games is not None:
            self.latest_games.add(batch["places"].tolist(), games)
        return starts, games

    def play_on(self, dialogs: list[Dialog], regions: Tensor, last_turns: list[int], seeds: list[list[int]]) -> Tensor:
        """Return the guesses of unfinished dialogs, once they have been played to their last turns."""
        games = play(self.model, dialogs, regions, last_turns, seeds, self.temperature)
        return self.model.guess(pad(games, regions.device))

    def compute_loss(self, model: nn.Module, inputs: Batch, return_outputs: bool = False, **kwargs: Any) -> Any:
        tokens, given, options = inputs["tokens"], inputs["human_rounds"], inputs.get("options")
        output = model(tokens, inputs["regions"], given, self.temperature, options and options.tokens)
        # The surprise of the sampled tokens is an estimate of the entropy.
        sampled = (output.layout.turns > 2 * given[:, None]) & (tokens != PADDING)
        self.record_metrics(human_rounds=given, entropy=-output.log_probs[sampled])
        human = torch.arange(self.model.config.rounds, device=given.device) < given[:, None]
        policy_loss = -(inputs["advantages"] * output.log_probs).sum() / len(tokens)
        loss = policy_loss + self.supervised_loss(output, inputs, human)
        return (loss, output) if return_outputs else loss

    def _rewards(self, tokens: Tensor, layout: Layout, regions: Tensor, places: Tensor) -> dict[str, Tensor]:
        """Return each kind of reward for every round, `(B, T)`."""
        bots, real = self.model, real_regions(regions)
        with self.accelerator.autocast():
            guesses = bots.guess(tokens)
            attention, *_ = bots.look(tokens, layout, bots.lm_of(ANSWERER).read(tokens), regions)
        return {
            "task": self.args.task_weight * rewards.task_rewards(rewards.feature_errors(guesses, mean_region(regions))),
            "diversity": rewards.diversity_rewards(attention, real),
            "informativity": rewards.informativity_rewards(attention, real),
            **({"information": self._similar.information(guesses, places)} if self._similar else {}),
        }

    def _advantages(self, parts: dict[str, Tensor], games: list[Dialog], played: Tensor) -> Tensor:
        """Return each bot's weighted advantages `(B, T, 2)`, and move the baselines."""
        task = parts["task"]
        self.record_metrics(reward=task[played], reward_std=task[played].std(correction=0))
        for name, part in parts.items():
            spread = gather(part[played]).std(correction=0)
            self.record_metrics(**{f"rewards/{name}/mean": part[played], f"rewards/{name}/std": spread})

        advantages, dialogs = [], sum(gather_object([len(games)]))
        for bot, keys in enumerate(self.bot_keys):
            reward = torch.stack([getattr(keys, f"{name}_coef") * part for name, part in parts.items()]).sum(dim=0)
            baseline: Any = self.baselines[bot]
            if self.args.baseline == "round":
                # Of the other games, so that a small batch does not shrink the advantage.
                total, others = gather(reward * played).sum(dim=0), gather(played).sum(dim=0) - 1
                baseline = torch.where(others > 0, (total - reward) / others.clamp(min=1), baseline)
            advantage, all_rewards = reward - baseline, gather(reward[played].cpu()).double()
            if bot == QUESTIONER and self.multipliers.costs:
                std = float(all_rewards.std(correction=0))
                advantage[played] = self._constrained(advantage[played], std, games, played)
            advantages.append(keys.policy_weight * advantage * played)
            self.baselines[bot] = rewards.updated_baseline(self.baselines[bot], float(all_rewards.mean()), dialogs)
            self.record_metrics(**{f"baseline/{BOTS[bot]}": self.baselines[bot]})
        return torch.stack(advantages, dim=-1)

    def _constrained(self, advantages: Tensor, reward_std: float, games: list[Dialog], played: Tensor) -> Tensor:
        """Charge the played questions their costs, each scaled to the reward's spread, and move the multipliers."""
        texts = [self.model.vocabulary.decode_turns(game) for game in games]
        so_far = [texts[row][: 2 * number + 2] for row, number in played.nonzero().tolist()]
        costs = rewards.question_costs(self.multipliers.costs, so_far, self._asked).to(advantages)
        charges = reward_std * rewards.standardize(costs, all_costs := gather(costs.cpu()).double())
        advantages = constrained_advantages(advantages, charges, self.multipliers.values.to(costs))
        # Only now: a multiplier that knew this batch would be high just when a rare cost shows, and over-punish it.
        self.multipliers.update(all_costs)
        described = self.multipliers.describe(all_costs)
        self.record_metrics(**{name: value for name, value in described.items() if not math.isnan(value)})
        return advantages

    def save_extra_state(self, checkpoint: Path) -> None:
        if self.args.should_save:
            curriculum = {"place": self.curriculum_place, "human_rounds": self.human_rounds}
            baselines = dict(zip(BOTS, self.baselines, strict=True))
            write_json(checkpoint / _STATE, {"baselines": baselines, "curriculum": curriculum})
            self.multipliers.save(checkpoint)
            if self.latest_games is not None:
                self.latest_games.save(checkpoint)

    def load_extra_state(self, checkpoint: Path) -> None:
        self.baselines = [read_json(checkpoint / _STATE)["baselines"][name] for name in BOTS]
        self.multipliers.load(checkpoint)
        if self.latest_games is not None:
            self.latest_games.load(checkpoint)


class DialogRefitTrainer(DialogRLTrainer):
    """The control for `DialogRLTrainer`: the same games, from which only the feature head learns."""

    def __init__(self, model: DialogBots, *others: Any, **kwargs: Any) -> None:
        super().__init__(model, *others, **kwargs)
        self.add_callback(_HoldPolicies())

    def training_step(self, model: nn.Module, inputs: Batch, *args: Any, **kwargs: Any) -> Tensor:
        # A `words` head takes no gradient, but fp16's scaler needs one.
        if not self.model.reads_words or self.accelerator.scaler is not None:
            return super().training_step(model, inputs, *args, **kwargs)
        guesses = self.model.guess(pad(self.play_games(inputs, self.state.global_step)[1], self.args.device))
        return rewards.feature_errors(guesses, mean_region(inputs["regions"])).mean()


class _HoldPolicies(TrainerCallback):
    def on_pre_optimizer_step(self, *args: Any, model: DialogBots, **kwargs: Any) -> None:
        for weight in set(model.parameters()) - set(model.questioner.head.parameters()):
            weight.grad = None


def cosine_penalty(states: Tensor) -> Tensor:
    """Murahari et al.'s penalty `(B, T)` on a questioner whose states `(B, T + 1, H)` repeat (arXiv 1909.10470)."""
    return functional.cosine_similarity(states[:, 1:], states[:, :-1], dim=-1)


def huber_penalty(states: Tensor) -> Tensor:
    """Their other penalty. It is negative, and falls as states part, so the states must be bounded."""
    return -functional.huber_loss(states[:, 1:], states[:, :-1], reduction="none", delta=_HUBER_DELTA).sum(dim=-1)


def check_recipe(splits: DatasetDict, configs: dict[str, Any]) -> None:
    """Refuse, before any training, stages that could not work on their data."""
    check_splits(splits)
    sft = configs["sft"]
    self_play_stages = [name for name in ("refit", "rl") if name in configs]
    for name in self_play_stages:
        _require_self_play(configs[name], sft.rounds, name)
    if len({configs[name].max_steps for name in self_play_stages}) > 1:
        logger.warning("`refit` and `rl` differ in `max_steps`, so the first is no fair control.")
    if sft.model_name_or_path != UNTRAINED:
        pretrained_lm_config(sft.model_name_or_path, sft.num_hidden_layers)
        load_tokenizer(sft.model_name_or_path, "sft.model_name_or_path")


def _require_self_play(args: DialogRLConfig, rounds: int, stage: str = "rl") -> None:
    if (most := args.most_human_rounds) >= rounds:
        raise InputError(
            f"{stage}.most_human_rounds: is {most}, which leaves no self-play in {rounds} rounds. Lower it."
        )


def _decayed(schedule: Callable[[int], float], keys: BotKeys) -> Callable[[int], float]:
    floor = min(1, keys.min_learning_rate / keys.learning_rate)
    return lambda step: schedule(step) * max(floor, keys.learning_rate_decay**step)


class _ClipEachBot(TrainerCallback):
    def __init__(self, bots: dict[nn.Module, BotKeys]) -> None:
        self.bots = bots

    def on_pre_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        for bot, keys in self.bots.items():
            if keys.max_grad_norm and (weights := list(bot.parameters())):
                nn.utils.clip_grad_norm_(weights, keys.max_grad_norm)
