"""The model that a stage starts from, and what a saved model remembers of its training."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, fields
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, LlamaConfig
from transformers.utils import cached_file

from hf_rlft.data.storage import MANIFEST, read_json, write_json
from hf_rlft.errors import InputError
from hf_rlft.models.adapters import ADAPTER_CONFIG, base_of, load_with_adapter
from hf_rlft.models.pretrained import lm_config, load_lm
from hf_rlft.models.saving import GRAMMAR_FILE, model_folder
from hf_rlft.text.data.formats import Text
from hf_rlft.tokens.grammar import Grammar
from hf_rlft.tokens.text import UNTRAINED, load_tokenizer

DEFAULT_LENGTH = 256
_UNTRAINED_SHAPE = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
_MODEL_FILES = ["*.json", "*.jinja", "*.model", "*.safetensors", "*.txt", "pytorch_model*.bin"]
UNTRAINED_CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}:\n{{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}"
)


@dataclass
class Source:
    """A model that training starts from, with what it takes to load the same one again.

    Attributes:
        name: A Hub id, a folder, or `untrained`.
        seed: That of an untrained model's weights.
    """

    name: str
    dtype: str = "float32"
    seed: int = 0

    def __post_init__(self) -> None:
        if self.name != UNTRAINED and Path(self.name).expanduser().exists():
            self.name = str(model_folder(self.name).resolve())

    @classmethod
    def named_in(cls, args: Any, name: str | Path | None = None) -> Self:
        """Read a trainer's config. `name` takes the place of its `model_name_or_path`."""
        if name is None and (name := args.model_name_or_path) is None:
            raise InputError("`model_name_or_path` is missing. Name one, such as HuggingFaceTB/SmolLM2-135M-Instruct.")
        if args.model_revision not in (None, "main") and not Path(name).exists():
            # As a folder, which an adapter of it then keeps. By its id, an adapter would find the latest revision.
            name = model_folder(name, revision=args.model_revision, allow_patterns=_MODEL_FILES)
        dtype = (args.model_init_kwargs or {}).get("dtype", args.dtype) or "float32"
        return cls(str(name), str(dtype).removeprefix("torch."), args.seed)

    @classmethod
    def saved_in(cls, folder: Path) -> Self:
        return cls(str(folder), (Trained.read(folder).base or {}).get("dtype", "float32"))

    @cached_property
    def folder(self) -> Path | None:
        """The model's files, if they are local, or are an adapter or a model of ours on the Hub."""
        if self.name == UNTRAINED:
            return None
        if Path(self.name).is_dir():
            return Path(self.name)
        # Loading the model will say what is wrong with a name.
        for mark in (MANIFEST, ADAPTER_CONFIG):
            with suppress(OSError, ValueError):
                cached_file(self.name, mark)
                return model_folder(self.name)
        return None

    @property
    def adapter(self) -> Path | None:
        return self.folder if self.folder and (self.folder / ADAPTER_CONFIG).exists() else None

    def config(self) -> Any:
        """Return the config without loading weights, and refuse what is no language model."""
        if self.name == UNTRAINED:
            return LlamaConfig(**_UNTRAINED_SHAPE)
        return lm_config(base_of(self.adapter) if self.adapter else self.name, encoder_decoders=True)

    def tokenizer(self) -> Any:
        tokenizer = load_tokenizer(self.name)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        return tokenizer

    def grammar(self) -> Grammar | None:
        return Grammar.from_pretrained(self.folder) if self.folder and (self.folder / GRAMMAR_FILE).exists() else None

    def load(self, tokenizer: Any = None, is_trainable: bool = False) -> Any:
        """Return the model. An untrained one is sized for `tokenizer`."""
        if self.name == UNTRAINED:
            ids = {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
            config = LlamaConfig(vocab_size=len(tokenizer), **_UNTRAINED_SHAPE, **ids)
            with torch.random.fork_rng([]):
                torch.manual_seed(self.seed)
                return AutoModelForCausalLM.from_config(config).eval()
        dtype = str(self.config().dtype or "float32").removeprefix("torch.") if self.dtype == "auto" else self.dtype
        if self.adapter:
            return load_with_adapter(self.adapter, dtype=dtype, is_trainable=is_trainable)[0]
        return load_lm(self.name, dtype)

    @contextmanager
    def for_trl(self, tokenizer: Any) -> Iterator[Any]:
        """Yield a trainer's `model`. It is a name where it can be, since TRL loads the reference by that name."""
        if self.name != UNTRAINED:
            yield self.load(is_trainable=True) if self.adapter else self.name
            return
        with TemporaryDirectory(prefix="hf-rlft-") as folder:
            # Every process needs its own copy, and `save_pretrained` writes only on the first.
            model = self.load(tokenizer)
            model.config.architectures = [type(model).__name__]
            model.config.to_json_file(Path(folder) / "config.json")
            save_file(model.state_dict(), Path(folder) / "model.safetensors", metadata={"format": "pt"})
            yield folder


@dataclass
class Trained:
    """What a model's manifest says of how to prompt it and what to compare it with.

    Attributes:
        base: The fields of the `Source` that its training started from.
    """

    is_conversational: bool = False
    max_completion_length: int | None = None
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    stop_strings: list[str] | None = None
    base: dict[str, Any] | None = None

    @classmethod
    def read(cls, folder: Path) -> Self:
        manifest = read_json(folder / MANIFEST) if (folder / MANIFEST).is_file() else {}
        return cls(**{setting.name: manifest[setting.name] for setting in fields(cls) if setting.name in manifest})

    def write(self, folder: Path) -> None:
        write_json(folder / MANIFEST, read_json(folder / MANIFEST) | asdict(self))


def forget_local_base(folder: Path, final_path: Path) -> None:
    """Remove a local base model's path from a saved model's manifest. A run calls this on its final model.

    Models get shared, and a path on the machine that trained one is of no use to anyone else.
    """
    trained = Trained.read(folder)
    if trained.base and Path(trained.base["name"]).is_absolute():
        trained.base = None
        trained.write(folder)


def prompt_ids(tokenizer: Any, prompts: list[Text], chat_template_kwargs: dict[str, Any]) -> list[list[int]]:
    """Tokenize prompts as TRL does in training."""
    if isinstance(prompts[0], str):
        return tokenizer(prompts, verbose=False)["input_ids"]
    if not tokenizer.chat_template:
        raise InputError("The prompts are messages, but the model has no chat template. Give it plain text.")
    options = {"add_generation_prompt": True, "return_dict": False, **chat_template_kwargs}
    return tokenizer.apply_chat_template(prompts, **options)


def end_tokens(model: Any, tokenizer: Any) -> list[int]:
    stored = model.generation_config.eos_token_id
    ids = [tokenizer.eos_token_id, *(stored if isinstance(stored, list) else [stored])]
    return [token for token in dict.fromkeys(ids) if token is not None]


def positions(config: Any) -> int | None:
    """Return how many tokens a model can read. Rotary and relative positions have no such end, but a table has."""
    config = config.get_text_config()
    return None if getattr(config, "rope_parameters", None) else getattr(config, "max_position_embeddings", None)
