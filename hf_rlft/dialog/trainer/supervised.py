"""Both bots' supervised losses: all of the first stage, and the human rounds and the guesses of the second."""

from typing import Any

import torch
from datasets import Dataset
from torch import Tensor, nn
from torch.nn import functional

from hf_rlft.dialog.data.corpus import Corpus
from hf_rlft.dialog.evaluation.games import measure_games, self_play
from hf_rlft.dialog.losses import cosine_penalty, huber_penalty
from hf_rlft.dialog.modeling.bots import DialogBots, DialogBotsOutput
from hf_rlft.dialog.modeling.sight import mean_region
from hf_rlft.dialog.rewards import feature_errors
from hf_rlft.dialog.trainer.distractors import Distractors, Options
from hf_rlft.dialog.trainer.optimizing import TwoBotTrainer
from hf_rlft.dialog.turns import Dialog, pad
from hf_rlft.trainers.measuring import MeasuringTrainer
from hf_rlft.trainers.noting import NotingTrainer


def _places(corpus: Corpus) -> Dataset:
    """The lengths are for `train_sampling_strategy: group_by_length`."""
    return Dataset.from_dict({"place": range(len(corpus)), "length": list(map(len, corpus.dialogs))})


def _collate(rows: list[dict[str, int]]) -> dict[str, Tensor]:
    return {"places": torch.tensor([row["place"] for row in rows])}


class DialogTrainer(MeasuringTrainer, NotingTrainer, TwoBotTrainer):
    """A batch is the `places` of its dialogs in the corpus."""

    def __init__(self, model: DialogBots, args: Any, corpus: Corpus, validation: Corpus) -> None:
        self.corpus, self.validation = corpus, validation
        self._distractors = (
            Distractors(corpus.dialogs, model.answerer.sight.words.weight) if model.config.ranking_head else None
        )
        super().__init__(
            model=model,
            args=args,
            data_collator=_collate,
            train_dataset=_places(corpus),
            eval_dataset=_places(validation),
            measure=self._validate,
        )
        if args.freeze_feature_head:
            model.questioner.head.requires_grad_(False)

    def compute_loss(self, model: nn.Module, inputs: dict[str, Tensor], *args: Any, **kwargs: Any) -> Tensor:
        corpus, places = self.corpus if model.training else self.validation, inputs["places"].tolist()
        regions = corpus.regions(places).to(self.args.device)
        dialogs = [corpus.dialogs[place] for place in places]
        options = self.draw_options(dialogs, places)
        output = model(pad(dialogs, self.args.device), regions, options=options and options.tokens)
        return self.supervised_loss(output, mean_region(regions), output.layout.rounds, options)

    def seeds(self, places: list[int]) -> list[tuple[int, int, int]]:
        """Return what each dialog's randomness follows from, which is the same on any number of processes."""
        return [(self.args.seed, self.state.global_step * self.model.training, place) for place in places]

    def draw_options(self, dialogs: list[Dialog], places: list[int]) -> Options | None:
        seeds = [(1, *seed) for seed in self.seeds(places)]
        return None if self._distractors is None else self._distractors.draw(dialogs, seeds, self.args.device)

    @torch.no_grad()
    def prediction_step(self, model: nn.Module, inputs: dict[str, Tensor], *args: Any, **kwargs: Any) -> Any:
        return self.compute_loss(model, inputs) if self.validates_loss else None, None, None

    def supervised_loss(
        self, output: DialogBotsOutput, targets: Tensor, human: Tensor, options: Options | None
    ) -> Tensor:
        """Return the mean over dialogs of the sum over rounds, divided by the rounds of a game.

        Args:
            human: Shape `(B, T)`: the rounds whose words are to be imitated.
            options: Those of the same rounds.
        """
        args, bots, rounds = self.args, self.model, output.layout.rounds
        guesses, cross_entropies = output.guesses, -output.layout.by_turn(output.log_probs)
        if args.feature_dropout and bots.training and not bots.reads_words:
            guesses = bots.questioner.head(functional.dropout(output.states, args.feature_dropout))
        errors = feature_errors(guesses, targets)
        terms = {
            "question_loss": (args.question_weight, cross_entropies[:, 1::2][human]),
            "answer_loss": (1.0, cross_entropies[:, 2::2][human]),
            "feature_error": (args.feature_weight, torch.cat([errors[:, 0], errors[:, 1:][rounds]])),
            "cosine_penalty": (args.cosine_penalty, cosine_penalty(output.states)[rounds]),
            "huber_penalty": (args.huber_penalty, huber_penalty(output.states)[rounds]),
        }
        if options is not None:
            terms["ranking_loss"] = (1.0, options.losses(output.queries, output.option_vectors))
        if bots.training:
            self.note(**{name: values for name, (_, values) in terms.items()})
        total = torch.stack([weight * values.sum() for weight, values in terms.values()]).sum()
        return total / (len(targets) * bots.config.rounds)

    def _validate(self) -> dict[str, Any]:
        games = self_play(self.model, self.validation, self.args.eval_batch_size)
        return measure_games(self.model, games, self.validation.targets, self.args.eval_batch_size)
