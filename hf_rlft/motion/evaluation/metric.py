"""The embedding metrics as an `evaluate` module, which needs no network. It stands apart as that import is slow."""

import datasets
import evaluate
import numpy as np

from hf_rlft.motion.evaluation.motions import frechet_distance, mean_pair_distance, retrieval_hits


class MotionMetrics(evaluate.Metric):
    """An `evaluate` module for FID, R-precision, matching score and diversity, on the embeddings of any evaluator.

    `compute` takes `predictions`, `references` and `captions`, which are the embeddings of the generated motions, of
    the real motions and of their captions, row by row.
    """

    def _info(self) -> evaluate.MetricInfo:
        embedding = datasets.List(datasets.Value("float32"))
        return evaluate.MetricInfo(
            description="HumanML3D's text-to-motion metrics.",
            citation="Guo et al., Generating Diverse and Natural 3D Human Motions from Text, CVPR 2022.",
            inputs_description="Embeddings of generated motions, of the real ones, and of their captions, row by row.",
            features=datasets.Features({"predictions": embedding, "references": embedding, "captions": embedding}),
        )

    def _compute(self, predictions: list, references: list, captions: list, seed: int = 0) -> dict[str, float]:
        motions, real, texts = (np.array(rows) for rows in (predictions, references, captions))
        hits = retrieval_hits(texts, motions, np.random.default_rng(seed), shuffles=20).mean(axis=0)
        return {
            "fid": frechet_distance(motions, real),
            **{f"r_precision_top{rank}": float(share) for rank, share in enumerate(hits, start=1)},
            "matching_score": float(np.linalg.norm(texts - motions, axis=1).mean()),
            "diversity": mean_pair_distance(motions),
        }
