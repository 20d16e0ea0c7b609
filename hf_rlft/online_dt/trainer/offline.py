"""Maximum likelihood on windows of episodes, with the entropy held above a target."""

import logging
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DataLoader
from transformers import TrainerCallback

from hf_rlft.data.tensor_files import load_buffer, save_buffer
from hf_rlft.objectives.duals import Temperature
from hf_rlft.online_dt.acting import play_shared
from hf_rlft.online_dt.episodes import Episode, Steps
from hf_rlft.online_dt.evaluation import measure_episodes
from hf_rlft.online_dt.modeling.transformer import OnlineDT
from hf_rlft.online_dt.trainer.lamb import Lamb
from hf_rlft.runs.results import Measure
from hf_rlft.trainers.extra_state import ExtraStateTrainer
from hf_rlft.trainers.measuring import MeasuringTrainer
from hf_rlft.trainers.noting import NotingTrainer

logger = logging.getLogger(__name__)

_TEMPERATURE = "temperature.safetensors"
_CPU = torch.device("cpu")


def _collate(numbers: list[int]) -> dict[str, int]:
    return {"number": numbers[0]}


class OfflineTrainer(MeasuringTrainer, NotingTrainer, ExtraStateTrainer):
    """An update's windows and noise follow from the seed and its number, however many passes and processes share it."""

    # All logged episodes are for training, so a validation only plays new ones.
    validates_loss = False

    def __init__(
        self, model: OnlineDT, args: Any, episodes: Sequence[Episode], validation_seeds: Sequence[int]
    ) -> None:
        adam = {"lr": args.learning_rate, "betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}
        super().__init__(
            model=model,
            args=args,
            data_collator=_collate,
            train_dataset=range(args.max_steps * args.gradient_accumulation_steps),
            eval_dataset=range(1),
            optimizer_cls_and_kwargs=(Lamb, adam) if args.uses_lamb else None,
            callbacks=[_Hooks(self)],
            measure=self._validate,
        )
        self.steps, self.validation_seeds = Steps(episodes), validation_seeds
        target = model.default_target_entropy if args.target_entropy is None else args.target_entropy
        self.temperature = Temperature(getattr(args, "initial_temperature", 1), target, args.temperature_learning_rate)
        self._terms: list[Tensor] = []
        self._earlier_updates = 0
        self._earlier_moments: list[dict[str, Tensor]] = []

    def get_train_dataloader(self) -> DataLoader:
        """It only counts the passes. A loader that read ahead would miss the episodes that a round adds."""
        return DataLoader(self.train_dataset, collate_fn=_collate)

    def draw_batch(self, number: int) -> dict[str, Tensor]:
        """Return this process's windows for a pass, with a `weight` for each step that is 0 on padding."""
        args, length = self.args, self.model.config.context_length
        shares = args.gradient_accumulation_steps * args.world_size
        share = number % args.gradient_accumulation_steps * args.world_size + args.process_index
        # Mixed by `hash`, since torch keeps only the low 32 bits of a seed.
        generator = torch.Generator().manual_seed(hash((args.seed, self.state.global_step)))
        starts = self.steps.draw_starts(shares * args.train_batch_size, generator)
        noise = torch.randn(len(starts), length, self.model.action.size, generator=generator)
        mask = self.steps.mask(starts, length)
        # One divisor for the whole update, so that a step weighs the same in any pass on any process.
        whole = {"noise": noise, "weight": mask * (shares / mask.sum())}
        own = {name: column.chunk(shares)[share] for name, column in whole.items()}
        return self._prepare_input(self.steps.windows(starts.chunk(shares)[share], length) | own)

    def compute_loss(self, model: nn.Module, inputs: dict[str, int], *args: Any, **kwargs: Any) -> Tensor:
        batch = self.draw_batch(inputs["number"])
        noise, weight = batch.pop("noise"), batch.pop("weight")
        policy = self.model.distribution(model(**batch).logits)
        nll = -(policy.log_prob(self.model.encode_actions(batch["actions"])) * weight).sum()
        entropy = (policy.entropy(noise) * weight).sum()
        self._terms.append(torch.stack([nll, entropy]).detach())
        return nll - self.temperature.value * entropy

    def before_update(self) -> None:
        pass

    def after_update(self) -> None:
        nll, entropy = self.accelerator.reduce(torch.stack(self._terms).mean(dim=0), "mean").tolist()
        self._terms = []
        self.temperature.update(entropy)
        self.note(nll=nll, entropy=entropy, temperature=self.temperature.value)

    def _validate(self) -> dict[str, Measure]:
        model = self.model
        episodes = play_shared(model, self.validation_seeds, model.config.eval_rtg, self.args.eval_batch_size)
        return measure_episodes(episodes, model.environment)

    def save_extra_state(self, checkpoint: Path) -> None:
        if self.args.should_save:
            save_buffer(checkpoint / _TEMPERATURE, [self.temperature.state_dict()], self.state.global_step)

    def load_extra_state(self, checkpoint: Path) -> None:
        (state,), _ = load_buffer(checkpoint / _TEMPERATURE, _CPU)
        self.temperature.load_state_dict(state)

    def hand_over(self, path: Path) -> None:
        """Save what `take_over` needs."""
        moments = self.optimizer.state_dict()["state"]
        records: list[dict[str, Any]] = [self.temperature.state_dict(), {"optim": self._optimizer_name}]
        save_buffer(path, records + [moments[index] for index in sorted(moments)], self.state.global_step)

    def take_over(self, path: Path) -> None:
        """Go on with an earlier stage's temperature, its optimiser's moments and its place in the schedule."""
        (temperature, earlier, *moments), self._earlier_updates = load_buffer(path, _CPU)
        self.temperature.load_state_dict(temperature)
        if earlier["optim"] == self._optimizer_name:
            self._earlier_moments = moments
        else:
            logger.warning("The optimiser starts afresh, since `offline` used another: %s.", earlier["optim"])

    @property
    def _optimizer_name(self) -> str:
        return "lamb" if self.args.uses_lamb else self.args.optim.value

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        optimizer = super().create_optimizer(*args, **kwargs)
        if self._earlier_moments:
            optimizer.load_state_dict(optimizer.state_dict() | {"state": dict(enumerate(self._earlier_moments))})
            self._earlier_moments = []
        return optimizer

    def create_scheduler(self, num_training_steps: int, *args: Any, **kwargs: Any) -> Any:
        scheduler = super().create_scheduler(self._earlier_updates + num_training_steps, *args, **kwargs)
        if self._earlier_updates and isinstance(scheduler, LambdaLR):
            scheduler.last_epoch = self._earlier_updates - 1
            # torch warns of a schedule that moves before its optimiser has.
            with warnings.catch_warnings(action="ignore"):
                scheduler.step()
        return scheduler


class _Hooks(TrainerCallback):
    def __init__(self, trainer: OfflineTrainer) -> None:
        self.trainer = trainer

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.trainer.before_update()

    def on_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        self.trainer.after_update()
