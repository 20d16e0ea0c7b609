"""An adapter's base model: finding it, keeping a local one with the adapter, and merging the two."""

import json
import logging
import shutil
from pathlib import Path

from peft import PeftModel
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

from hf_rlft.errors import InputError
from hf_rlft.runs.divergence import require_finite_weights
from hf_rlft.runs.storage import MANIFEST, MANIFEST_VERSION, read_json, whole_folder, write_json

logger = logging.getLogger(__name__)

ADAPTER_CONFIG = "adapter_config.json"
BASE = "base"
_BASE_KEY = "base_model_name_or_path"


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
    write_json(folder / MANIFEST, read_json(folder / MANIFEST) | {"format_version": MANIFEST_VERSION})
    weights = [*base.glob("model*.safetensors")] or [*base.glob("pytorch_model*.bin")]
    for path in (base / "config.json", *base.glob("generation_config.json"), *base.glob("*.index.json")):
        shutil.copyfile(path, folder / BASE / path.name)
    for path in weights:
        try:
            # A second name for the same bytes takes no space.
            (folder / BASE / path.name).hardlink_to(path.resolve())
        except OSError:
            shutil.copyfile(path, folder / BASE / path.name)


def export_merged(folder: Path, output_dir: Path, subfolder: str = "") -> None:
    """Write a plain transformers model, with an adapter and its added tokens merged in, and its tokenizer."""
    if not ((home := folder / subfolder) / ADAPTER_CONFIG).exists():
        raise InputError(f"{home} holds no adapter, so there is nothing to merge.")
    if output_dir.exists() and (not output_dir.is_dir() or any(output_dir.iterdir())):
        raise InputError(f"{output_dir} is not an empty folder. Choose another `--output_dir`.")
    if not (home / "tokenizer_config.json").exists():
        raise InputError(f"{home} holds no tokenizer. Save it there with `tokenizer.save_pretrained`.")
    try:
        tokenizer, config = AutoTokenizer.from_pretrained(home), AutoConfig.from_pretrained(name := base_of(folder))
        base = (AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM).from_pretrained(name)
    except (OSError, ValueError) as error:
        raise InputError(f"{folder}: its base model cannot be loaded: {str(error).splitlines()[0]}") from None
    # Merging in half precision would round much of the adapter away.
    base.float()
    if len(tokenizer) > base.get_input_embeddings().weight.size(0):
        base.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    merged = PeftModel.from_pretrained(base, str(home)).merge_and_unload()
    merged.config.tie_word_embeddings = merged.get_input_embeddings().weight is merged.get_output_embeddings().weight
    with whole_folder(output_dir.resolve()) as written:
        merged.save_pretrained(written)
        tokenizer.save_pretrained(written)
        require_finite_weights(written, f"{folder} is not exported")
    for part in sorted({path.stem for path in home.glob("*.safetensors")} - {"adapter_model"}):
        logger.warning("The export lacks `%s`, which transformers has no place for. `hf_rlft.load` uses it.", part)
