"""The questioner and the answerer, as one model."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import ModelOutput

from hf_rlft.dialog.modeling.ranker import Ranker
from hf_rlft.dialog.modeling.sight import Sight
from hf_rlft.dialog.modeling.speaker import Speaker
from hf_rlft.dialog.modeling.vocabulary import Vocabulary
from hf_rlft.dialog.modeling.words import WordHead
from hf_rlft.dialog.turns import ANSWERER, BOTS, PADDING, QUESTIONER, Layout


class DialogBotsConfig(PreTrainedConfig):
    """`lm` is the config of each bot's LM, and `regions` says how the data's features were made.

    The other keys are explained in `dialog.configs`.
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
    word_penalties: list | None = None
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


class DialogBots(PreTrainedModel):
    """Both LMs read the same text. Only the answerer's `sight` is shown the image, after its LM.

    Attributes:
        questioner: Its `lm`, unless that is shared, and its feature `head`.
        answerer: Likewise, with its `sight` and perhaps a `ranker`.
        gallery: The mean regions of some held-out images, among which a game on a new image is ranked.
    """

    config_class = DialogBotsConfig
    main_input_name = "tokens"
    vocabulary: Vocabulary
    gallery: Tensor

    def __init__(self, config: DialogBotsConfig) -> None:
        super().__init__(config)
        lm: Any = config.lm
        regions: Any = config.regions
        width, size = config.state_size, regions["size"]
        head = WordHead(lm["vocab_size"], size, config.rounds) if self.reads_words else nn.Linear(width, size)
        self.questioner: Any = nn.ModuleDict({"head": head})
        self.answerer: Any = nn.ModuleDict({"sight": Sight(lm["vocab_size"], size, width, config.sight_size)})
        if config.ranking_head:
            self.answerer["ranker"] = Ranker(lm["vocab_size"], width, config.sight_size)
        self.lm: Speaker | None = Speaker(lm, width)
        if not config.shared_lm:
            self.part_lms()
        self.register_buffer("gallery", torch.zeros(config.gallery_size, size))
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        """Keep what the constructors drew."""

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
            return self.questioner.head([[token for token in row if token != PADDING] for row in tokens.tolist()])
        if states is None:
            states = _round_states(self.lm_of(QUESTIONER).read(tokens), Layout(tokens))
        return self.questioner.head(states).float()


def _round_states(states: Tensor, layout: Layout) -> Tensor:
    rows = torch.arange(len(states), device=states.device)[:, None]
    return functional.layer_norm(states[rows, layout.ends[:, ::2]].float(), states.shape[-1:])
