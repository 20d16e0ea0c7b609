"""REINFORCE for both bots, on the rounds that they play after the human ones."""

import math
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import gather_object
from torch import Tensor, nn

from hf_rlft.data.storage import read_json, write_json
from hf_rlft.dialog import rewards
from hf_rlft.dialog.configs import DialogRLConfig
from hf_rlft.dialog.data.corpus import Corpus
from hf_rlft.dialog.modeling.bots import DialogBots, DialogBotsOutput
from hf_rlft.dialog.modeling.sight import mean_region, real_regions
from hf_rlft.dialog.play import play
from hf_rlft.dialog.trainer.costs import count_questions, question_costs, standardize
from hf_rlft.dialog.trainer.curriculum import human_rounds
from hf_rlft.dialog.trainer.lookahead import lookahead_rewards
from hf_rlft.dialog.trainer.refitting import LatestGames
from hf_rlft.dialog.trainer.supervised import DialogTrainer
from hf_rlft.dialog.turns import ANSWERER, BOTS, PADDING, QUESTIONER, Dialog, count_rounds, first_rounds, pad
from hf_rlft.models.pretrained import turn_off_dropout
from hf_rlft.objectives.advantages import constrained_advantages
from hf_rlft.trainers.extra_state import ExtraStateTrainer
from hf_rlft.trainers.multipliers import Multipliers
from hf_rlft.trainers.noting import from_everyone

_STATE = "self_play.json"


class SelfPlayTrainer(DialogTrainer, ExtraStateTrainer):
    """
    Attributes:
        baselines: Each bot's, by its number.
    """

    validates_loss = False

    def __init__(self, model: DialogBots, args: DialogRLConfig, corpus: Corpus, validation: Corpus) -> None:
        # The policy that is trained must be the one that played.
        turn_off_dropout(model)
        super().__init__(model, args, corpus, validation)
        self.baselines = [0.0, 0.0]
        self.multipliers = Multipliers(args.question_costs())
        self.asked = count_questions(model.vocabulary, corpus.dialogs if args.costs else [])
        self.latest_games = None
        if model.reads_words and not args.freeze_feature_head:
            self.latest_games = LatestGames(corpus)
            self.add_callback(self.latest_games)

    @property
    def curriculum_place(self) -> int:
        """It follows from the trainer's state, so resumes with that."""
        steps = self.args.curriculum_steps
        return self.state.global_step // steps if steps else int(self.state.epoch or 0)

    @property
    def human_rounds(self) -> int:
        return human_rounds(self.curriculum_place, self.args.most_human_rounds, self.args.fewest_human_rounds)

    def compute_loss(self, model: nn.Module, inputs: dict[str, Tensor], *args: Any, **kwargs: Any) -> Tensor:
        bots, device, temperature = self.model, self.args.device, self.args.temperature
        places = inputs["places"].tolist()
        regions = self.corpus.regions(places).to(device)
        starts = [first_rounds(self.corpus.dialogs[place], self.human_rounds) for place in places]
        seeds, options = self.seeds(places), self.draw_options(starts, places)
        games = play(bots, starts, regions, 2 * bots.config.rounds, seeds, temperature)
        if self.latest_games is not None:
            self.latest_games.add(places, games)

        given, tokens = torch.tensor(list(map(count_rounds, starts)), device=device), pad(games, device)
        output = model(tokens, regions, given, temperature, options and options.tokens)
        played = torch.arange(bots.config.rounds, device=device) >= given[:, None]
        with torch.no_grad():
            task, advantages = self._advantages(output, regions, games, played)
            by_turn = torch.cat([task.new_zeros(len(games), 1), advantages.flatten(1)], dim=1)
            by_token = by_turn.gather(1, output.layout.turns)
            if self.args.lookahead:
                # An answer's marker finishes it, so keeps the reward that the round really got.
                turns = output.layout.turns
                words = (turns > 2 * given[:, None]) & (turns % 2 == 0) & (tokens > ANSWERER)
                at = words.nonzero().tolist()
                drops = lookahead_rewards(bots, games, regions, at, self.args.lookahead, seeds, temperature)
                actual = task.gather(1, (turns // 2 - 1).clamp(min=0))[words]
                by_token[words] += self.bot_keys[ANSWERER].policy_weight * (self.args.task_weight * drops - actual)

        # The surprise of the sampled tokens is an estimate of the entropy.
        sampled = (output.layout.turns > 2 * given[:, None]) & (tokens != PADDING)
        self.note(human_rounds=given, entropy=-output.log_probs[sampled])
        policy_loss = -(by_token * output.log_probs).sum() / len(games)
        return policy_loss + self.supervised_loss(output, mean_region(regions), ~played, options)

    def _advantages(
        self, output: DialogBotsOutput, regions: Tensor, games: list[Dialog], played: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the task rewards `(B, T)`, and each bot's weighted advantages `(B, T, 2)`. Move the baselines."""
        errors, real = rewards.feature_errors(output.guesses, mean_region(regions)), real_regions(regions)
        task = self.args.task_weight * rewards.task_rewards(errors)
        diversity = rewards.diversity_rewards(output.attention, real)
        informativity = rewards.informativity_rewards(output.attention, real)
        parts = {"task": task, "diversity": diversity, "informativity": informativity}
        self.note(reward=task[played], reward_std=task[played].std(correction=0))
        self.note(**{f"rewards/{name}/mean": part[played] for name, part in parts.items()})
        self.note(
            **{f"rewards/{name}/std": from_everyone(part[played]).std(correction=0) for name, part in parts.items()}
        )

        advantages, dialogs = [], sum(gather_object([len(games)]))
        for bot, keys in enumerate(self.bot_keys):
            reward = task + keys.diversity_coef * diversity + keys.informativity_coef * informativity
            advantage, everyones = reward - self.baselines[bot], from_everyone(reward[played].double())
            if bot == QUESTIONER and self.multipliers.costs:
                spread = float(everyones.std(correction=0))
                advantage[played] = self._constrained(advantage[played], spread, games, played)
            advantages.append(keys.policy_weight * advantage * played)
            self.baselines[bot] = rewards.updated_baseline(self.baselines[bot], float(everyones.mean()), dialogs)
            self.note(**{f"baseline/{BOTS[bot]}": self.baselines[bot]})
        return task, torch.stack(advantages, dim=-1)

    def _constrained(self, advantages: Tensor, spread: float, games: list[Dialog], played: Tensor) -> Tensor:
        """Charge the played questions their costs, each with the `spread` of the reward, and move the multipliers."""
        texts = [self.model.vocabulary.decode_turns(game) for game in games]
        so_far = [texts[row][: 2 * number + 2] for row, number in played.nonzero().tolist()]
        costs = question_costs(self.multipliers.costs, so_far, self.asked).to(advantages)
        self.multipliers.update(everyones := from_everyone(costs.double()))
        multipliers = self.multipliers.values.to(costs)
        described = self.multipliers.describe(everyones)
        self.note(**{name: value for name, value in described.items() if not math.isnan(value)})
        return constrained_advantages(advantages, spread * standardize(costs, everyones), multipliers)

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
