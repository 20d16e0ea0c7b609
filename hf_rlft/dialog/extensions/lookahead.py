"""Monte Carlo lookahead: what each word of an answer is worth, by finishing the answer from there several times.

With `lookahead` above 0, `DialogRLTrainer` gives a word this in place of its round's task reward.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from hf_rlft.dialog.data.dataset import mean_region
from hf_rlft.dialog.data.tokens import Dialog, count_rounds
from hf_rlft.dialog.rewards import feature_errors, task_rewards

_COMPLETIONS_AT_ONCE = 256
# Takes unfinished dialogs, their regions, their last turns and their seeds. Plays on, and returns the guesses.
PlayOn = Callable[[list[Dialog], Tensor, list[int], list[list[int]]], Tensor]


@torch.no_grad()
def lookahead_rewards(
    play_on: PlayOn,
    games: Sequence[Dialog],
    regions: Tensor,
    tokens: Sequence[Sequence[int]],
    samples: int,
    seeds: Sequence[Sequence[int]],
) -> Tensor:
    """Return, for each of `tokens`, the mean drop in its round's feature error over the answers that go on from it.

    Args:
        tokens: The row and the place of words within answers.
        seeds: One for each game.
    """
    tries = [(row, place, sample) for row, place in tokens for sample in range(samples)]
    drops = [regions.new_zeros(0)]
    for first in range(0, len(tries), _COMPLETIONS_AT_ONCE):
        some = tries[first : first + _COMPLETIONS_AT_ONCE]
        starts, images = [games[row][: place + 1] for row, place, _ in some], regions[[row for row, _, _ in some]]
        before = [count_rounds(start) for start in starts]
        their_seeds = [[*seeds[row], place, sample] for row, place, sample in some]
        guesses = play_on(starts, images, [2 * rounds + 2 for rounds in before], their_seeds)
        drops.append(task_rewards(feature_errors(guesses, mean_region(images)))[range(len(some)), before])
    return torch.cat(drops).view(-1, samples).mean(dim=1)
