"""Working with a trainer's model when DeepSpeed or FSDP has spread its weights over the processes."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import Trainer
from trl.distributed import DistributedBackend
from trl.models import unwrap_model_for_generation


def has_sharded_weights(trainer: Trainer) -> bool:
    return trainer.is_fsdp_enabled or DistributedBackend(trainer.accelerator).is_zero3


@contextmanager
def whole_weights(trainer: Trainer) -> Iterator[None]:
    """Gather the weights, so that `generate` can run. Every process must enter."""
    args, model = trainer.args, trainer.model_wrapped
    with (
        unwrap_model_for_generation(
            model,
            trainer.accelerator,
            gather_deepspeed3_params=getattr(args, "ds3_gather_for_generation", True),
            gradient_checkpointing_kwargs=args.gradient_checkpointing_kwargs,
        ),
        DistributedBackend(trainer.accelerator).summon_full_params(model, recurse=False),
    ):
        yield


def trained_weights(trainer: Trainer, part: nn.Module | None = None) -> dict[str, Tensor]:
    """Return a whole copy of each parameter that trains, in the model or a part of it. Every process must call this."""
    weights = (part or trainer.model).named_parameters()
    return whole_copies(trainer, {name: weight for name, weight in weights if weight.requires_grad})


def whole_copies(trainer: Trainer, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    with DistributedBackend(trainer.accelerator).gather_params(list(weights.values())):
        whole = {name: x.full_tensor() if isinstance(x, DTensor) else x for name, x in weights.items()}
        return {name: weight.detach().to("cpu", copy=True) for name, weight in whole.items()}
