"""Adapters: finding and keeping their base model, merging them into it, and loading one as a reference."""

import json
import logging
import shutil
from pathlib import Path

from peft import PeftConfig, PeftModel, get_peft_model_state_dict, load_peft_weights, set_peft_model_state_dict
from torch import nn
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from hf_rlft.compat.peft import mend_token_rows, without_importing_bitsandbytes
from hf_rlft.data.storage import MANIFEST, read_json, whole_folder, write_json
from hf_rlft.errors import InputError
from hf_rlft.models.pretrained import load_lm
from hf_rlft.models.saving import GRAMMAR_FILE, require_files, require_finite_weights

logger = logging.getLogger(__name__)

ADAPTER_CONFIG = "adapter_config.json"
BASE = "base"
_BASE_KEY = "base_model_name_or_path"
_WEIGHTS = "adapter_model.safetensors"


def base_of(folder: Path) -> str:
    """Return the name or the path of the base model of a folder with an adapter."""
    if (folder / BASE).exists():
        return str(folder / BASE)
    return json.loads((folder / ADAPTER_CONFIG).read_bytes())[_BASE_KEY]


def adapter_config_with_base(path: Path, base: Path | str) -> str:
    return json.dumps({**json.loads(path.read_bytes()), _BASE_KEY: str(base)}, indent=2)


def point_to_own_base(folder: Path, final_path: Path) -> None:
    """If a model folder holds its base model, say where that will be. Only plain PEFT needs to be told."""
    for path in folder.rglob(ADAPTER_CONFIG) if (folder / BASE).exists() else []:
        path.write_text(adapter_config_with_base(path, final_path / BASE))


def include_local_base(folder: Path) -> None:
    """Put a base model that is on no Hub into its adapter's folder, so that the folder works wherever it goes."""
    if not (folder / ADAPTER_CONFIG).exists() or (folder / BASE).exists():
        return
    if not (base := Path(base_of(folder))).is_absolute() or not base.is_dir():
        return
    (folder / BASE).mkdir()
    manifest = read_json(folder / MANIFEST)
    write_json(folder / MANIFEST, manifest | {"format_version": max(2, manifest.get("format_version", 1))})
    weights = [*base.glob("model*.safetensors")] or [*base.glob("pytorch_model*.bin")]
    for path in (base / "config.json", *base.glob("generation_config.json"), *base.glob("*.index.json"), *weights):
        shutil.copyfile(path, folder / BASE / path.name)


def load_with_adapter(
    folder: Path, subfolder: str = "", dtype: str = "float32", is_trainable: bool = False
) -> tuple[PeftModel, PreTrainedTokenizerBase]:
    """Return a folder's base model with the adapter in `subfolder`, sized for any added tokens, and its tokenizer."""
    require_files(folder / subfolder, ADAPTER_CONFIG, _WEIGHTS, "tokenizer_config.json")
    base, tokenizer = load_lm(base_of(folder), dtype), AutoTokenizer.from_pretrained(folder / subfolder)
    if len(tokenizer) > base.get_input_embeddings().weight.size(0):
        # The adapter holds the added rows, so how they start here is of no account.
        base.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    with without_importing_bitsandbytes():
        model = PeftModel.from_pretrained(base, str(folder / subfolder), is_trainable=is_trainable)
    mend_token_rows(model)
    return model, tokenizer


def export_merged(folder: Path, output_dir: Path, subfolder: str = "") -> None:
    """Write a plain transformers model, with an adapter and its tokens merged in, its tokenizer and its grammar."""
    if not ((home := folder / subfolder) / ADAPTER_CONFIG).exists():
        raise InputError(f"{home} holds no adapter, so there is nothing to merge.")
    if output_dir.exists() and (not output_dir.is_dir() or any(output_dir.iterdir())):
        raise InputError(f"{output_dir} is not an empty folder. Choose another `--output_dir`.")
    if not (home / "tokenizer_config.json").exists():
        raise InputError(f"{home} holds no tokenizer. Save it there with `tokenizer.save_pretrained`.")
    # In float32, since merging in half precision would round much of the adapter away.
    model, tokenizer = load_with_adapter(folder, subfolder)
    merged = model.merge_and_unload()
    merged.config.tie_word_embeddings = merged.get_input_embeddings().weight is merged.get_output_embeddings().weight
    with whole_folder(output_dir.resolve()) as written:
        merged.save_pretrained(written)
        tokenizer.save_pretrained(written)
        if (home / GRAMMAR_FILE).exists():
            shutil.copyfile(home / GRAMMAR_FILE, written / GRAMMAR_FILE)
        require_finite_weights(written, f"{folder} is not exported")
    for part in sorted({path.stem for path in home.glob("*.safetensors")} - {"adapter_model", "value_head"}):
        logger.warning("The export lacks `%s`, which transformers has no place for. `hf_rlft.load` uses it.", part)


def load_reference(model: nn.Module, folder: str) -> None:
    """Put a saved adapter's weights into the frozen adapter `ref`, which TRL has made as a copy of the policy's."""
    configs = getattr(model, "peft_config", {})
    if "ref" not in configs:
        raise InputError("`reference_adapter` needs a `beta` above 0, and a `PeftModel` as the model.")
    if not (Path(folder) / _WEIGHTS).exists():
        raise InputError(f"`reference_adapter`: {folder} has no {_WEIGHTS}. Name a checkpoint or an adapter's folder.")
    weights, config = load_peft_weights(folder, device="cpu"), PeftConfig.from_pretrained(folder)
    expected = get_peft_model_state_dict(model, adapter_name="ref", save_embedding_layers=False)
    fits = all(name in weights and weights[name].shape == weight.shape for name, weight in expected.items())
    if not fits or getattr(config, "lora_alpha", None) != getattr(configs["ref"], "lora_alpha", None):
        raise InputError(
            f"`reference_adapter`: {folder} has other layers, tokens, rank or `lora_alpha` than the policy's adapter. "
            "Name a checkpoint of the same model."
        )
    set_peft_model_state_dict(model, {name: weights[name] for name in expected}, adapter_name="ref")
