"""The answer-ranking metrics as an `evaluate` module. It stands apart because `evaluate` is slow to import."""

import datasets
import evaluate
import numpy as np

from hf_rlft.dialog.evaluation.answers import answer_figures, answer_rank, ndcg


class AnswerMetrics(evaluate.Metric):
    """MRR, recall, mean rank and NDCG, for the option scores of any answerer."""

    def _info(self) -> evaluate.MetricInfo:
        return evaluate.MetricInfo(
            description="VisDial's retrieval metrics. A tie counts against the true answer.",
            citation="Das et al., Visual Dialog, CVPR 2017.",
            inputs_description="Each round's scores and its true option. `relevance` has a list, or None, for each.",
            features=datasets.Features(
                {"predictions": datasets.List(datasets.Value("float64")), "references": datasets.Value("int64")}
            ),
        )

    def _compute(
        self, predictions: list[list[float]], references: list[int], relevance: list[list[float] | None] | None = None
    ) -> dict[str, float]:
        scores = [np.array(row) for row in predictions]
        ranks = np.array([answer_rank(row, true) for row, true in zip(scores, references, strict=True)])
        metrics = {name: float(values.mean()) for name, values in answer_figures(ranks).items()}
        pairs = zip(scores, relevance or [None] * len(scores), strict=True)
        if gains := [ndcg(row, np.array(relevant)) for row, relevant in pairs if relevant and any(relevant)]:
            metrics["ndcg"] = float(np.mean(gains))
        return metrics
