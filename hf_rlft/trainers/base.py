"""The base class of every trainer of ours."""

import logging
from collections.abc import Mapping
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from accelerate.utils import gather_object
from torch import Tensor, nn

from hf_rlft.compat.transformers_trainer import TrainerSeams, avoid_data_parallel
from hf_rlft.data.storage import following_the_umask
from hf_rlft.data.tensor_files import restore_part, save_part
from hf_rlft.errors import InputError
from hf_rlft.models.saving import TEXT, SystemModel, write_manifest
from hf_rlft.trainers.sharding import has_sharded_weights, trained_weights, whole_weights

logger = logging.getLogger(__name__)


class ExtraPart(NamedTuple):
    module: nn.Module
    learning_rate: float


class BaseTrainer(TrainerSeams):
    """`transformers.Trainer`, with the hooks that RL needs. Each does nothing until it is overridden.

    They are `measure`, `parameter_groups` and `extra_parts` below, and `save_extra_state`, `load_extra_state` and
    `save_final_model`. Every process calls them.

    Attributes:
        config_class: That of `args`, for a subclass that calls `checked_args`.
        validates_loss: Whether an evaluation takes the loss on `eval_dataset`, beside calling `measure`.
    """

    config_class: Any
    validates_loss = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._recorded: dict[str, list[float]] = {}
        super().__init__(*args, **kwargs)
        is_alone = self.args.world_size == 1 and not (self.args.use_cpu or self.is_model_parallel)
        if is_alone and (visible := torch.cuda.device_count()) > 1:
            _say_how_to_use_all_gpus(visible)

    def create_accelerator_and_postprocess(self) -> None:
        # The first call that `Trainer` makes once it has `args`. Neither TRL nor our rollouts work in `DataParallel`.
        avoid_data_parallel(self.args)
        super().create_accelerator_and_postprocess()

    def checked_args(self, args: Any) -> Any:
        """Return `args`, or by default a new `config_class`."""
        if not isinstance(args := args or self.config_class(), self.config_class):
            raise InputError(f"`args` must be a `{self.config_class.__name__}`, but is a {type(args).__name__}.")
        # Already now, since the batch sizes in `args` count the GPUs.
        avoid_data_parallel(args)
        return args

    def eval_split(self, given: Any) -> Any:
        """Return the split that `get_eval_dataloader` is asked for: itself, by its name, or by default."""
        split = self.eval_dataset if given is None else given
        if not (split := self.eval_dataset[split] if isinstance(split, str) else split):
            raise InputError("There is nothing to evaluate on. Pass a split from `load_data` as `eval_dataset`.")
        return split

    def measure(self) -> Mapping[str, Any]:
        """Return what the model does on held-out data, as numbers or `Measure`s. Each can pick the best checkpoint."""
        return {}

    def parameter_groups(self) -> dict[nn.Module, float]:
        """Return the modules that have a learning rate of their own. One schedule scales all the rates."""
        return dict(self.extra_parts().values())

    def extra_parts(self) -> dict[str, ExtraPart]:
        """Return small modules that train inside the model but have no place in its files. Each is saved by name."""
        return {}

    def record_metrics(self, **metrics: Tensor | float) -> None:
        """Count every number towards its metric's mean in the next log. All processes must record the same names.

        The report draws `reward`, `reward_std`, `entropy` and `costs/NAME/*`.
        """
        for name, given in metrics.items():
            values = torch.as_tensor(given.detach().cpu() if isinstance(given, Tensor) else given, dtype=torch.float64)
            total, count = self._recorded.get(name, (0.0, 0))
            self._recorded[name] = [total + values.sum().item(), count + values.numel()]

    @property
    def unlogged_metrics(self) -> dict[str, Any]:
        """What has been recorded since the last log, which a run keeps in its checkpoints."""
        return self._recorded

    @unlogged_metrics.setter
    def unlogged_metrics(self, stored: dict[str, Any]) -> None:
        self._recorded = stored

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs:
            of_processes, self._recorded = gather_object([self._recorded]), {}
            for name in sorted(of_processes[0]):
                total, count = map(sum, zip(*(sums.get(name, (0, 0)) for sums in of_processes), strict=True))
                logs[name] = total / count if count else float("nan")
        super().log(logs, *args, **kwargs)

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        return super().prediction_step(*args, **kwargs) if self.validates_loss else (None, None, None)

    def evaluation_loop(self, dataloader: Any, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> Any:
        output = super().evaluation_loop(dataloader, *args, metric_key_prefix=metric_key_prefix, **kwargs)
        if getattr(self.measure, "__func__", None) is BaseTrainer.measure:
            return output
        with whole_weights(self) if has_sharded_weights(self) else nullcontext():
            measures = self.measure()
        output.metrics.update({f"{metric_key_prefix}_{name}": getattr(x, "value", x) for name, x in measures.items()})
        return output

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        is_new = self.optimizer is None
        optimizer = super().create_optimizer(*args, **kwargs)
        for module, rate in self.parameter_groups().items() if is_new else []:
            of_module = set(module.parameters())
            for group in list(optimizer.param_groups):
                if moved := [weight for weight in group["params"] if weight in of_module]:
                    group["params"] = [weight for weight in group["params"] if weight not in of_module]
                    optimizer.add_param_group({**group, "params": moved, "lr": rate})
            # DeepSpeed drops empty groups from the optimiser, but not from the schedule.
            optimizer.param_groups[:] = [group for group in optimizer.param_groups if group["params"]]
        return optimizer

    def save_model(self, output_dir: str | Path | None = None, *args: Any, **kwargs: Any) -> None:
        """Write a folder that `hf_rlft.load` opens."""
        with following_the_umask(Path(output_dir or self.args.output_dir), self.args.should_save):
            super().save_model(output_dir, *args, **kwargs)

    def save_final_model(self, folder: Path) -> None:
        self.save_weights(folder)
        is_language_model = hasattr(self.model, "generate") and not isinstance(self.model, SystemModel)
        if self.args.should_save and is_language_model:
            write_manifest(folder, TEXT)

    def save_weights(self, folder: Path) -> None:
        super().save_weights(folder)
        for name, part in self.extra_parts().items():
            weights = trained_weights(self, part.module)
            if self.args.should_save:
                save_part(name, weights, folder)

    def on_weights_loaded(self, checkpoint: Path) -> None:
        # These two restore every weight that trains from files of their own.
        if not (self.is_deepspeed_enabled or self.is_fsdp_enabled):
            for name, part in self.extra_parts().items():
                restore_part(name, part.module, checkpoint)


@cache
def _say_how_to_use_all_gpus(visible: int) -> None:
    logger.warning(
        "Training on 1 of the %d visible GPUs. To use them all, start with `accelerate launch --multi_gpu "
        "--num_processes %d`, followed by your script or by `-m hf_rlft run ...` with a new `--output_dir`.",
        visible,
        visible,
    )


def gather(values: Tensor) -> Tensor:
    """Join every process's values, which may differ in number, on this process's device."""
    return torch.cat(gather_object([values.detach().cpu()])).to(values.device)


def as_list(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [] if given is None else [given]
