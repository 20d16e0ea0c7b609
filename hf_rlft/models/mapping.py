"""Loading a model that is about to be sharded, so that no process holds a whole copy of its own.

transformers maps a safetensors file into memory, and a node's processes share its pages. FSDP2 and ZeRO-3 then copy
each process's shard out of it, one weight at a time. Unlike their own ways of loading, this leaves a whole model in
view until then, to add tokens or an adapter to, and does not touch reward models.
"""

import hashlib
import logging
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock
from safetensors import SafetensorError
from transformers import PreTrainedModel
from transformers.integrations import is_deepspeed_zero3_enabled, is_fsdp_enabled

from hf_rlft.compat.patching import patched

logger = logging.getLogger(__name__)

# Some weights, such as fp32 norms beside bf16 layers, are converted in any model.
_LEAST_MAPPED = 0.9


def load_mapped(load: Callable[[str], PreTrainedModel], name: str, settings: object) -> PreTrainedModel:
    """Return `load(name)`. If loading converts the weights, one process does it and the node's others map the result.

    Args:
        settings: Whatever else decides what `load` gives.
    """
    if (job := _job_folder()) is None:
        return load(name)
    folder = job / f"hf_rlft-{hashlib.sha256(repr((name, settings)).encode()).hexdigest()[:16]}"
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            model = load(name)
            if mapped_share(model) >= _LEAST_MAPPED or model.device.type != "cpu" or hasattr(model, "hf_quantizer"):
                return model
            try:
                # transformers would write only on the first process of all the nodes.
                with patched([(model, "should_save_on_this_rank", lambda is_main_process: True)]):
                    model.save_pretrained(folder, save_original_format=False)
            except (OSError, SafetensorError, ValueError) as error:
                shutil.rmtree(folder, ignore_errors=True)
                logger.warning("Each process holds '%s' whole, since no shared copy can be written: %s", name, error)
                return model
            del model
        model = load(str(folder))
        (folder / f"mapped-by-{os.environ['LOCAL_RANK']}").touch()
        if len(list(folder.glob("mapped-by-*"))) == int(os.environ["LOCAL_WORLD_SIZE"]):
            # The pages outlive their file's name.
            shutil.rmtree(folder, ignore_errors=True)
    model.name_or_path = model.config.name_or_path = name
    return model


def mapped_share(model: PreTrainedModel) -> float:
    """Return the share of a model's weights that are a file's pages, and not the process's own memory."""
    sizes = [(weight.nbytes, not weight.untyped_storage().resizable()) for weight in model.parameters()]
    return sum(size for size, is_mapped in sizes if is_mapped) / sum(size for size, _ in sizes)


def _job_folder() -> Path | None:
    """Return the launcher's private folder on this node, if several of its processes will shard a model."""
    is_on = {name: os.environ.get(f"ACCELERATE_USE_{name}", "").lower() == "true" for name in ("FSDP", "DEEPSPEED")}
    will_shard = is_on["FSDP"] or (is_on["DEEPSPEED"] and os.environ.get("ACCELERATE_DEEPSPEED_ZERO_STAGE") == "3")
    # The user has chosen the libraries' own ways.
    if not will_shard or is_deepspeed_zero3_enabled() or is_fsdp_enabled():
        return None
    error_file = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))
    has_peers = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > 1
    return error_file.parents[1] if has_peers and error_file.name == "error.json" else None
