"""Scorers for PyLate's `score_metric`. Here padding never beats a negative similarity."""

from lateops.integrations.sentence_transformers import (
    colbert_kd_scores,
    colbert_scores,
    colbert_scores_pairwise,
)

__all__ = ["colbert_kd_scores", "colbert_scores", "colbert_scores_pairwise"]
