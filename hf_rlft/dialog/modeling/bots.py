"""The questioner and the answerer, as one model."""

import copy
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor, nn
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedConfig
from transformers.utils import ModelOutput

from hf_rlft.data.storage import read_json, write_json
from hf_rlft.dialog.configs import DialogSFTConfig
from hf_rlft.dialog.data.dataset import TEXT_COLUMNS, drawn_settings, settings_of, targets_of, texts_of
from hf_rlft.dialog.data.tokens import ANSWERER, BOTS, PADDING, QUESTIONER, Layout, Vocabulary, unpad
from hf_rlft.dialog.extensions.counting import with_counting_rounds
from hf_rlft.dialog.extensions.ranking_head import Ranker
from hf_rlft.dialog.extensions.word_head import WordHead
from hf_rlft.dialog.modeling.language_model import Speaker, pretrained_lm_config, untrained_lm_config
from hf_rlft.dialog.modeling.region_attention import RegionAttention
from hf_rlft.errors import InputError
from hf_rlft.models.pretrained import load_lm
from hf_rlft.models.saving import SystemModel
from hf_rlft.tokens.text import UNTRAINED, learn_tokenizer, load_tokenizer

_VOCABULARY = "vocabulary.json"
_GALLERY_SIZE = 999
_KEPT_KEYS = ("sight_size", "shared_lm", "feature_head", "ranking_head", "rounds", "max_turn_tokens")


class DialogBotsConfig(PreTrainedConfig):
    """The shape of the bots. `DialogSFTConfig` explains the keys that are not listed here.

    Attributes:
        lm: The config of each bot's LM, as a dict. By default it is a tiny GPT-NeoX that is `state_size` wide.
        regions: The fields of the data's `RegionSettings`. By default they are those of `drawn`.
        word_penalties: `caption_ridge` and `dialog_ridge`.
    """

    model_type = "hf_rlft_dialog_bots"

    format_version: int = 1
    lm: dict | None = None
    regions: dict | None = None
    state_size: int = 64
    sight_size: int = 128
    shared_lm: bool = False
    feature_head: str = "state"
    ranking_head: bool = False
    word_penalties: list | tuple = (3.0, 30.0)
    rounds: int = 10
    max_turn_tokens: int = 20
    gallery_size: int = 0


@dataclass
class DialogBotsOutput(ModelOutput):
    """For `T` rounds. A short dialog repeats its last state and guess.

    Attributes:
        log_probs: Shape `(B, L)`: of each token under its speaker. 0 where nobody chose it.
        states: Shape `(B, T + 1, H)`: the questioner's after the caption and each answer, normalised.
        guesses: Shape `(B, T + 1, D)`.
        attention: Shape `(B, T, K)`: the answerer's over the regions.
        layout: Where the turns lie.
        queries: The ranking head's for each round, to score `option_vectors` with.
    """

    log_probs: Tensor
    states: Any = None
    guesses: Any = None
    attention: Any = None
    layout: Any = None
    queries: Any = None
    option_vectors: Any = None


class DialogBots(SystemModel):
    """The questioner and the answerer, as one model. Make new ones with `from_dataset`.

    Each bot is a causal LM over the whole dialog, in place of the paper's LSTMs, so that its cache serves every round.
    Only the answerer's `sight` is shown the image, after its LM. A region's attention score includes its best match
    with a word of the question, and the scores also gate a sum and a count, because attention that sums to 1 cannot say
    "none" or "three". States are normalised before the feature head and the penalties, since the Huber term would
    otherwise fall without end.

    Attributes:
        questioner: Its `lm`, unless that is shared, and its feature `head`.
        answerer: Likewise, with its `sight` and perhaps a `ranker`.
        gallery: The mean regions of some held-out images, among which a game on a new image is ranked.
    """

    config_class = DialogBotsConfig
    main_input_name = "tokens"
    system = "dialog"
    gallery: Tensor

    def __init__(self, config: DialogBotsConfig, vocabulary: Vocabulary | None = None) -> None:
        """Draw random weights. Bots with no `vocabulary` read and say token ids only."""
        super().__init__(config)
        self.vocabulary: Any = vocabulary
        lm = config.lm = config.lm or untrained_lm_config(len(vocabulary or range(256)), config.state_size).to_dict()
        config.regions = config.regions or asdict(drawn_settings())
        width, size = config.state_size, config.regions["size"]
        head = WordHead(lm["vocab_size"], size, config.rounds) if self.reads_words else nn.Linear(width, size)
        self.questioner: Any = nn.ModuleDict({"head": head})
        self.answerer: Any = nn.ModuleDict({"sight": RegionAttention(lm["vocab_size"], size, width, config.sight_size)})
        if config.ranking_head:
            self.answerer["ranker"] = Ranker(lm["vocab_size"], width, config.sight_size)
        self.lm: Speaker | None = Speaker(lm, width)
        if not config.shared_lm:
            self.part_lms()
        self.register_buffer("gallery", torch.zeros(config.gallery_size, size))
        if isinstance(head, WordHead) and vocabulary is not None:
            head.learn_kinds([vocabulary.decode([token]) for token in range(len(vocabulary))])
        self.post_init()

    @classmethod
    @torch.no_grad()
    def from_dataset(
        cls, dataset: Dataset, args: DialogSFTConfig | None = None, gallery: Dataset | None = None
    ) -> "DialogBots":
        """Make new bots for the words and the regions of a training split.

        Args:
            args: Names the LM that they start from, and sets their shape.
            gallery: The split among whose images a game on a new image is ranked. By default it is `dataset`.
        """
        keys: Any = args or DialogSFTConfig
        dataset = with_counting_rounds(dataset, keys.counting_rounds, keys.seed)

        def texts() -> Iterator[str]:
            return (text for row in dataset.select_columns(TEXT_COLUMNS) for text in texts_of(row))

        if (name := keys.model_name_or_path) == UNTRAINED:
            tokenizer = learn_tokenizer(texts(), lowercase=True)
            shape = untrained_lm_config(len(tokenizer), keys.hidden_size, keys.num_hidden_layers)
            lm = AutoModelForCausalLM.from_config(shape)
        else:
            lm = load_lm(name, config=pretrained_lm_config(name, keys.num_hidden_layers))
            tokenizer = load_tokenizer(name, "sft.model_name_or_path")
        vocabulary = Vocabulary.of_texts(tokenizer, texts(), keys.min_token_count)
        if not vocabulary.token_ids:
            raise InputError(f"sft.min_token_count: no token is used {keys.min_token_count} times. Lower it.")

        words, outputs = lm.get_input_embeddings().weight, lm.get_output_embeddings().weight
        body, regions, images = lm.base_model, settings_of(dataset), targets_of(gallery or dataset)[:_GALLERY_SIZE]
        body.set_input_embeddings(nn.Embedding.from_pretrained(vocabulary.rows_of(words)))
        body_config = {name: value for name, value in body.config.to_dict().items() if not name.startswith("_")}
        body_config |= dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
        config = DialogBotsConfig(
            lm=body_config | {"vocab_size": len(vocabulary)},
            regions=asdict(regions),
            state_size=outputs.size(1),
            word_penalties=[keys.caption_ridge, keys.dialog_ridge],
            gallery_size=len(images),
            **{name: getattr(keys, name) for name in _KEPT_KEYS},
        )
        bots = cls(config, vocabulary)
        bots.gallery.copy_(torch.tensor(images))
        for bot in (QUESTIONER, ANSWERER):
            bots.lm_of(bot).body.load_state_dict(body.state_dict())
            bots.lm_of(bot).head.weight.copy_(vocabulary.rows_of(outputs))
        bots.answerer.sight.name_regions(words, outputs, vocabulary, regions.categories)
        if config.ranking_head:
            bots.answerer.ranker.words.weight.copy_(bots.answerer.sight.words.weight)
        for weight in bots.questioner.head.parameters():
            weight.zero_()
        return bots

    def save_extra_files(self, folder: Path) -> None:
        write_json(folder / _VOCABULARY, {"token_ids": self.vocabulary and self.vocabulary.token_ids})
        if self.vocabulary is not None:
            # The bots have no use for one, and it would be a file of its own kind.
            self.vocabulary.tokenizer.chat_template = None
            self.vocabulary.tokenizer.save_pretrained(folder / "tokenizer")

    def load_extra_files(self, folder: Path) -> None:
        if (token_ids := read_json(folder / _VOCABULARY)["token_ids"]) is None:
            return
        try:
            loaded = AutoTokenizer.from_pretrained(folder / "tokenizer", local_files_only=True, trust_remote_code=False)
        except (OSError, ValueError) as error:
            reason = str(error).splitlines()[0]
            raise InputError(f"{folder}: cannot be loaded ({reason}). Copy the folder whole.") from None
        self.vocabulary = Vocabulary(loaded, token_ids)

    @property
    def reads_words(self) -> bool:
        return self.config.feature_head == "words"

    def part_lms(self) -> None:
        """Give each bot its own copy of a shared LM."""
        if self.lm is not None:
            self.questioner["lm"], self.answerer["lm"] = self.lm, copy.deepcopy(self.lm)
            self.lm, self.config.shared_lm = None, False

    def lm_of(self, bot: int) -> Speaker:
        return self.lm if self.lm is not None else getattr(self, BOTS[bot]).lm

    def forward(
        self,
        tokens: Tensor,
        regions: Tensor,
        human_rounds: Tensor | None = None,
        temperature: float = 1.0,
        options: Tensor | None = None,
    ) -> DialogBotsOutput:
        """Read whole dialogs in one pass.

        Args:
            tokens: Shape `(B, L)`, padded on the right.
            regions: Shape `(B, K, D)`.
            human_rounds: Shape `(B,)`. Later rounds are scored as they were sampled, at `temperature`.
            options: Shape `(U, L)`: answers for the ranking head.
        """
        layout = Layout(tokens)
        # Padding is last, so a causal LM needs no mask.
        asking = self.lm_of(QUESTIONER).read(tokens)
        answering = asking if self.lm is not None else self.lm_of(ANSWERER).read(tokens)
        attention, contexts, queries = self.look(tokens, layout, answering, regions)

        sampled = torch.zeros_like(tokens).bool() if human_rounds is None else layout.turns > 2 * human_rounds[:, None]
        is_missing = (layout.spoken == 0) & (tokens <= ANSWERER)
        is_forced = sampled & (layout.spoken >= self.config.max_turn_tokens)
        chosen = (tokens != PADDING) & (layout.turns > 0) & ~is_missing & ~is_forced
        log_probs = torch.zeros(tokens.shape, device=tokens.device)
        for bot, read in ((QUESTIONER, asking), (ANSWERER, answering)):
            at = rows, places = (chosen & ((layout.turns % 2 == 1) == (bot == QUESTIONER))).nonzero(as_tuple=True)
            before = read[rows, places - 1]
            if bot == ANSWERER:
                before = self.answerer.sight.fuse(before, contexts[rows, layout.turns[at] // 2 - 1])
            if temperature != 1:
                before = before / torch.where(sampled[at], temperature, 1.0)[:, None]
            logits = self.lm_of(bot).logits(before, bot, sampled[at], layout.spoken[at])
            log_probs = log_probs.index_put(at, -functional.cross_entropy(logits, tokens[at], reduction="none"))

        states = _round_states(asking, layout)
        vectors = None if options is None else self.answerer.ranker.options(options)
        return DialogBotsOutput(log_probs, states, self.guess(tokens, states), attention, layout, queries, vectors)

    def look(self, tokens: Tensor, layout: Layout, states: Tensor, regions: Tensor) -> tuple[Tensor, Tensor, Any]:
        """Return the answerer's attention `(B, T, K)`, contexts and any queries, from its LM's states `(B, L, H)`."""
        firsts, lasts = layout.ends[:, :-1:2] + 1, layout.ends[:, 1::2]
        rows = torch.arange(len(tokens), device=tokens.device)[:, None].expand_as(lasts)
        places = firsts[..., None] + torch.arange(int((lasts - firsts).max()) + 1, device=tokens.device)
        questions = tokens[rows[..., None], places.minimum(lasts[..., None])]
        questions = questions.masked_fill(places > lasts[..., None], PADDING).flatten(0, 1)
        scene, asked = self.answerer.sight.see(regions).select(rows.flatten()), states[rows, lasts].flatten(0, 1)
        attention, contexts = self.answerer.sight.attend(scene, asked, questions)
        queries = None
        if self.config.ranking_head:
            seen = contexts[:, : self.config.sight_size]
            later = torch.arange(tokens.size(1), device=tokens.device) >= firsts[..., None]
            histories = tokens[:, None].masked_fill(later, PADDING).flatten(0, 1)
            queries = self.answerer.ranker.queries(asked, questions, histories, seen).unflatten(0, lasts.shape)
        return attention.unflatten(0, lasts.shape), contexts.unflatten(0, lasts.shape), queries

    def guess(self, tokens: Tensor, states: Tensor | None = None) -> Tensor:
        """Return the questioner's guesses `(B, T + 1, D)`. `states` saves reading the tokens again."""
        if self.reads_words:
            return self.questioner.head(unpad(tokens))
        if states is None:
            states = _round_states(self.lm_of(QUESTIONER).read(tokens), Layout(tokens))
        return self.questioner.head(states).float()


def _round_states(states: Tensor, layout: Layout) -> Tensor:
    rows = torch.arange(len(states), device=states.device)[:, None]
    return functional.layer_norm(states[rows, layout.ends[:, ::2]].float(), states.shape[-1:])
