"""Measuring captions against one split of clips. BLEU and CIDEr read lower-case words with no punctuation."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
from datasets import Dataset
from sacrebleu import BLEU
from scipy.spatial.distance import cdist

from hf_rlft.motion.data.clips import iter_features
from hf_rlft.motion.evaluation.motions import SHUFFLES, measure_user_scores, retrieval_hits, sample_in_batches
from hf_rlft.motion.modeling.encoder import ContrastiveEncoder, split_words
from hf_rlft.motion.modeling.language import split_reasoning
from hf_rlft.motion.modeling.lm import MotionLM, Sampler
from hf_rlft.motion.rewards import cider
from hf_rlft.rewards.rouge import rouge
from hf_rlft.rewards.text_models import BERTScore
from hf_rlft.runs.results import RATE, Measure
from hf_rlft.runs.user_scores import Scorers

_ORDERS = 4


class CaptionJudge:
    """Holds a split's clips and references. ROUGE-L and BERTScore take a caption's best over its references."""

    def __init__(
        self,
        evaluator: ContrastiveEncoder,
        clips: Dataset,
        seed: int,
        batch_size: int,
        bertscore: BERTScore | None = None,
    ) -> None:
        self.evaluator, self.seed, self.batch_size, self.bertscore = evaluator, seed, batch_size, bertscore
        self.ids = list(clips["id"])
        self.clips, self.references = list(iter_features(clips)), list(clips["captions"])
        self.real = evaluator.embed_motions(self.clips)

    def measure(self, captions: Sequence[str]) -> dict[str, Measure]:
        """Measure one caption for each clip."""
        counts, texts = bleu_counts(captions, self.references), self.evaluator.embed_captions(captions)
        hits = retrieval_hits(texts, self.real, np.random.default_rng(self.seed), SHUFFLES)
        pairs = [
            (caption, other)
            for caption, references in zip(captions, self.references, strict=True)
            for other in references
        ]
        firsts = np.cumsum([0, *map(len, self.references[:-1])])

        def bleu_of(order: int, rows: np.ndarray) -> float:
            return bleu(counts[rows], order)

        measures = {f"bleu_{order}": Measure(partial(bleu_of, order), len(captions), RATE) for order in (1, 4)}
        measures["rouge_l"] = Measure.mean(np.maximum.reduceat([rouge(*pair) for pair in pairs], firsts), RATE)
        measures["cider"] = Measure.mean(cider(captions, self.references))
        if self.bertscore is not None:
            scores = self.bertscore(*zip(*pairs, strict=True))
            measures["bertscore"] = Measure.mean(np.maximum.reduceat(scores, firsts), (-math.inf, 1.0))
        measures |= {f"r_precision_top{rank}": Measure.mean(hits[:, rank - 1], RATE) for rank in (1, 2, 3)}
        measures["matching_score"] = Measure.mean(np.linalg.norm(texts - self.real, axis=1))
        measures["words"] = Measure.mean(np.array([len(caption.split()) for caption in captions]))
        return measures

    def measure_model(
        self, model: MotionLM, temperature: float, sample: Sampler | None = None, user_scorers: Scorers | None = None
    ) -> dict[str, Measure]:
        codes = model.vqvae.encode(self.clips)
        completions = sample_in_batches(model, codes, (self.seed,), temperature, self.batch_size, sample)
        columns = {"codes": codes, "captions": self.references, "id": self.ids}
        of_users = measure_user_scores(model, user_scorers or {}, [columns], [completions])
        return self.measure([split_reasoning(completion)[1] for completion in completions]) | of_users

    def nearest_captions(self, train: Dataset) -> list[str]:
        """Return the first caption of each clip's nearest training clip, as the evaluator sees them."""
        nearest = cdist(self.real, self.evaluator.embed_motions(list(iter_features(train)))).argmin(axis=1)
        return [references[0] for references in train.select(nearest)["captions"]]


def bleu_counts(captions: Sequence[str], references: Sequence[Sequence[str]]) -> np.ndarray:
    """Return for each caption what corpus BLEU sums: 4 counts of matches, 4 of n-grams, and the two lengths."""
    metric, rows = BLEU(tokenize="none", effective_order=True), []
    for caption, of_clip in zip(captions, references, strict=True):
        text, *others = (" ".join(split_words(text)) for text in (caption, *of_clip))
        score = metric.sentence_score(text, others)
        rows.append([*score.counts, *score.totals, score.sys_len, score.ref_len])
    return np.array(rows)


def bleu(counts: np.ndarray, order: int) -> float:
    """Return corpus BLEU from 0 to 1, with no smoothing, for rows of `bleu_counts`."""
    total = counts.sum(axis=0).tolist()
    matches, grams = total[:order], total[_ORDERS : _ORDERS + order]
    return BLEU.compute_bleu(matches, grams, *total[-2:], smooth_method="none", max_ngram_order=order).score / 100  # type: ignore[misc]
