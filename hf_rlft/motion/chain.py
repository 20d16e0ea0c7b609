"""Chain-of-Motion: sample candidates, score them with the rewards, and refine the best one's reasoning."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hf_rlft.data.receipts import is_whole
from hf_rlft.errors import InputError, suggest
from hf_rlft.motion import rewards
from hf_rlft.motion.decoding import SharedDecoder
from hf_rlft.motion.modeling.encoder import ContrastiveEncoder
from hf_rlft.motion.modeling.language import M2T, T2M, Layout, split_reasoning
from hf_rlft.motion.modeling.lm import MotionLM, Subject
from hf_rlft.motion.modeling.published import load_encoder
from hf_rlft.runs.folder import RunFolder
from hf_rlft.runs.keys import key
from hf_rlft.runs.scorers import Options, build_scorer
from hf_rlft.runs.user_code import import_function

_DEFAULT_WEIGHTS = {T2M: {"consistency": 1.0, "foot": 0.1}, M2T: {"consistency": 1.0}}
_NEED_THE_ANSWER = ("semantic", "cider")
_ROWS_AT_ONCE = 256
_ENCODER = "reward_encoder"


@dataclass
class ChainConfig:
    chain_of_motion: bool = key(False, "Whether to search among candidates, in place of taking one sample.")
    rounds: int = key(2, "Each after the first is asked to improve the best reasoning so far.", least=1)
    candidates: int = key(8, "Samples in a round.", least=1)
    chain_rewards: dict[str, float] = key({}, "Rewards and their weights. By default, mostly `consistency`.")

    def __post_init__(self) -> None:
        is_set = self.chain_rewards or (self.rounds, self.candidates) != (ChainConfig.rounds, ChainConfig.candidates)
        if is_set and not self.chain_of_motion:
            raise InputError("`rounds`, `candidates` and `chain_rewards` need `chain_of_motion`. Turn that on.")


class ChainOfMotion:
    """Picks for each input the candidate with the highest weighted sum of rewards. The rewards see only the input."""

    def __init__(self, model: MotionLM, config: ChainConfig, guidance_scale: float | None = None) -> None:
        self.guidance_scale = guidance_scale
        self.model, self.config, task = model, config, model.layout.task
        self.weights = config.chain_rewards or _DEFAULT_WEIGHTS[task]
        check_chain_rewards(self.weights, model.layout)
        self.decoder = SharedDecoder(model.vqvae)
        makers = rewards.makers(task, self.decoder, lambda: load_reward_encoder(model.source))
        scorers = (build_scorer(name, Options(), makers, model.vqvae.device) for name in self.weights)
        self.rewards = list(map(self.decoder.serving, scorers))

    def sample(self, subjects: Sequence[Subject], seed: int, temperature: float = 1.0) -> list[str]:
        """Return the best completion for each caption or, under `m2t`, each motion's codes."""
        if not temperature > 0:
            raise InputError("At a temperature of 0 all candidates are the same. Raise it.")
        size, generator = max(1, _ROWS_AT_ONCE // self.config.candidates), np.random.default_rng(seed)
        batches = (subjects[start : start + size] for start in range(0, len(subjects), size))
        return [best for batch in batches for best in self._search(batch, generator, temperature)]

    def _search(self, subjects: Sequence[Subject], generator: np.random.Generator, temperature: float) -> list[str]:
        count = self.config.candidates
        best, best_scores = [""] * len(subjects), np.full(len(subjects), -np.inf)
        repeated = [subject for subject in subjects for _ in range(count)]
        for _ in range(self.config.rounds):
            drafts = [split_reasoning(completion)[0] for completion in best for _ in range(count)]
            completions = self.model.sample(
                repeated, int(generator.integers(2**31)), temperature, drafts, self.guidance_scale
            )
            for row, scores in enumerate(self._score(repeated, completions).reshape(-1, count)):
                if scores.max() > best_scores[row]:
                    best[row], best_scores[row] = completions[row * count + scores.argmax()], scores.max()
        return best

    def _score(self, subjects: list[Subject], completions: list[str]) -> np.ndarray:
        columns = {"prompts": list(map(self.model.prompt, subjects)), "completions": completions}
        columns["caption" if self.model.layout.task == T2M else "codes"] = subjects  # type: ignore[assignment]
        scores = np.array([reward(**columns) for reward in self.rewards], dtype=float)
        self.decoder.forget()
        return np.array(list(self.weights.values())) @ np.nan_to_num(scores)


def check_chain_rewards(weights: dict[str, float], layout: Layout) -> None:
    task = layout.task
    known = [name for name in rewards.REWARDS[task] if name not in _NEED_THE_ANSWER]
    for name in weights:
        if name in _NEED_THE_ANSWER:
            raise InputError(
                f"chain_rewards: '{name}' compares with the right answer. Use `consistency` or `coherence`."
            )
        if name == "coherence" and not layout.max_reasoning_length:
            raise InputError("chain_rewards: 'coherence' judges reasoning, and this model writes none. Remove it.")
        if ":" in name:
            import_function(name)
        elif name not in known:
            raise InputError(f"chain_rewards: there is no reward '{name}' for {task}. {suggest(name, known)}")


def find_reward_encoder(model: Path | None) -> Path | None:
    """Return the encoder of the run around a model folder, which may have been redone since, or else the folder's."""
    runs = [] if model is None else [run for run in model.parents[:2] if RunFolder(run).recipe.exists()]
    homes = [*(RunFolder(run).output_of(_ENCODER) for run in runs), *([model / _ENCODER] if model else [])]
    return next((home for home in homes if is_whole(home)), None)


def load_reward_encoder(model: Path | None) -> ContrastiveEncoder:
    if (home := find_reward_encoder(model)) is None:
        raise InputError(
            f"The rewards 'consistency' and 'sides' need a `{_ENCODER}`, and {model or 'the recipe'} has none. "
            "Name the model's run folder, or add that stage to the recipe."
        )
    return load_encoder(home)


def pack_reward_encoder(folder: Path, final_path: Path, source: Path | None = None) -> None:
    """Copy the encoder, if there is one, into a model folder that is about to have a path in a run."""
    if home := find_reward_encoder(final_path) or find_reward_encoder(source):
        shutil.copytree(home, folder / _ENCODER, copy_function=shutil.copyfile, dirs_exist_ok=True)
