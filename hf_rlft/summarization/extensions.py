"""A countdown of the words left, added to the decoder's input embeddings (after Kikuchi et al., arXiv 1609.09552).

It plugs in as the language model's attribute `steering`, and `request_input="prefix"` leaves it out.
"""

import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from hf_rlft.data.batches import RolloutBatch
from hf_rlft.summarization.data.controls import Prompts

_SCALES = (0.5, 2.0, 4.0, 8.0, 16.0)
# Enough for the length and the abstractiveness, even spelled in bytes.
_REQUEST_TOKENS = 48


class Countdown(nn.Module):
    """Gives an offset `(B, T, D)` for each completion token. It forces nothing: the model learns what to make of it.

    A requested abstractiveness adds a learned vector in the same way.

    Args:
        scale: The std of the embedding table, so that one learning rate suits any model.
    """

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, prompts: Prompts, size: tuple[int, int], scale: float
    ) -> None:
        super().__init__()
        self.tokenizer, self.prompts, self.scale = tokenizer, prompts, scale
        self.levels = len(prompts.controls.density_edges) + 1
        self.weight = nn.Parameter(torch.zeros(len(_SCALES) + 1 + self.levels, size[1]))
        self._begins_word = _word_beginnings(tokenizer, size[0])
        self._requests: dict[tuple[int, ...], tuple[int, int]] = {}
        self._latest: tuple[Tensor, Tensor, Tensor] | None = None

    def forward(self, rows: RolloutBatch) -> Tensor:
        ids = rows.completion_ids
        # Decoding passes the same prompts at each token, and must not wait for the host there.
        if self._latest is None or self._latest[0] is not rows.prompt_ids:
            prompts = zip(rows.prompt_ids.cpu(), rows.prompt_mask.cpu().bool(), strict=True)
            requests = ids.new_tensor([self._request(prompt[mask]) for prompt, mask in prompts])
            self._latest = rows.prompt_ids, requests, torch.tensor(_SCALES, device=ids.device)
            self._begins_word = self._begins_word.to(ids.device)
        _, requests, scales = self._latest
        words, levels = requests.T
        left = (words[:, None] - self._begins_word[ids].cumsum(dim=1)).float()[..., None]
        nearness = (-left.clamp(min=0) / scales).exp()
        features = torch.cat([nearness, (left / 30).clamp(-0.3, 1.5)], dim=-1)
        of_length = (features - 0.3) * (words >= 0)[:, None, None]
        of_level = (levels[:, None, None] == torch.arange(self.levels, device=ids.device)).expand(*ids.shape, -1)
        return self.scale * torch.cat([of_length, of_level], dim=-1).to(self.weight.dtype) @ self.weight

    def _request(self, prompt: Tensor) -> tuple[int, int]:
        """Return the words and the abstractiveness that a prompt asks for, each −1 if it does not."""
        tokens = prompt[:_REQUEST_TOKENS] if self.prompts.is_encoder_decoder else prompt[-_REQUEST_TOKENS:]
        end = tuple(tokens.tolist())
        if end not in self._requests:
            if len(self._requests) > 4096:
                self._requests.clear()
            words, level = self.prompts.read(self.tokenizer.decode(end))
            self._requests[end] = (-1 if words is None else words, -1 if level is None else level)
        return self._requests[end]


def _word_beginnings(tokenizer: PreTrainedTokenizerBase, vocabulary_size: int) -> Tensor:
    """Return whether each token puts white space after a letter, whatever way the tokenizer has to mark that."""
    letter = tokenizer("a", add_special_tokens=False)["input_ids"][-1]
    pairs = [[letter, token] for token in range(min(len(tokenizer), vocabulary_size))]
    texts = tokenizer.batch_decode(pairs, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    begins = torch.tensor([text.lstrip()[1:2].isspace() for text in texts])
    return nn.functional.pad(begins, (0, vocabulary_size - len(begins)))
