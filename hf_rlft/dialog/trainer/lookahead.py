"""Monte Carlo lookahead: what each token of an answer is worth, by finishing the answer from there several times."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hf_rlft.dialog.modeling.bots import DialogBots
from hf_rlft.dialog.modeling.sight import mean_region
from hf_rlft.dialog.play import play
from hf_rlft.dialog.rewards import feature_errors, task_rewards
from hf_rlft.dialog.turns import Dialog, count_rounds, pad

_COMPLETIONS_AT_ONCE = 256


@torch.no_grad()
def lookahead_rewards(
    bots: DialogBots,
    games: Sequence[Dialog],
    regions: Tensor,
    tokens: Sequence[Sequence[int]],
    samples: int,
    seeds: Sequence[Sequence[int]],
    temperature: float,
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
        starts, own_regions = [games[row][: place + 1] for row, place, _ in some], regions[[row for row, _, _ in some]]
        before = [count_rounds(start) for start in starts]
        own_seeds = [[*seeds[row], place, sample] for row, place, sample in some]
        finished = play(bots, starts, own_regions, [2 * rounds + 2 for rounds in before], own_seeds, temperature)
        errors = feature_errors(bots.guess(pad(finished, regions.device)), mean_region(own_regions))
        drops.append(task_rewards(errors)[range(len(some)), before])
    return torch.cat(drops).view(-1, samples).mean(dim=1)
