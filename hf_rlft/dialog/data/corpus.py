"""A split as the bots read it: dialogs as tokens in memory, and regions left on the disk."""

from collections.abc import Sequence

import torch
from datasets import Dataset
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from hf_rlft.dialog.data.rows import TEXT_COLUMNS, settings_of, targets_of
from hf_rlft.dialog.modeling.vocabulary import Vocabulary
from hf_rlft.runs.processes import track


class Corpus:
    def __init__(self, rows: Dataset, vocabulary: Vocabulary) -> None:
        self.rows, self.settings, self.targets = rows, settings_of(rows), targets_of(rows)
        texts = track(rows.select_columns(TEXT_COLUMNS), "Tokenizing", len(rows))
        self.dialogs = [vocabulary.encode_dialog(row) for row in texts]
        self._regions = rows.select_columns("regions").with_format("numpy")

    def __len__(self) -> int:
        return len(self.dialogs)

    def regions(self, indices: Sequence[int]) -> Tensor:
        """Return shape `(B, K, D)`, padded with zeros."""
        flat = self._regions[list(indices)]["regions"]
        return pad_sequence([torch.tensor(own).float().view(-1, self.settings.size) for own in flat], batch_first=True)
