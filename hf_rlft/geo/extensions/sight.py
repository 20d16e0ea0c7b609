"""Sight, which the paper's agent lacks: what each patch says about where the goal lies. `sight_size: 0` omits it."""

import copy
import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn import functional

if TYPE_CHECKING:
    from hf_rlft.geo.modeling import GeoAgentConfig

# Brightness, and two differences of colour, which are much smoother in a photograph.
_OPPONENT_COLOURS = ((1 / 3, 1 / 3, 1 / 3), (1.0, 0.0, -1.0), (0.5, -1.0, 0.5))
# In grey levels. It keeps the logarithm finite on flat ground.
_FLOOR = 0.05
# A picture varies more along a whole side than from one line to the next.
_ALONG_WEIGHT = 0.3
# A seam that fits is worth many nats, which would take long to reach from weights of the usual size.
_EVIDENCE_SCALE = 3.0
# Filters learn in these terms: the mean and the difference of two lines, and the mean, slope and curvature along one.
_ACROSS = ((_ALONG_WEIGHT / 2, _ALONG_WEIGHT / 2), (-1.0, 1.0))
_ALONG = ((1 / 3, 1 / 3, 1 / 3), (-1.0, 0.0, 1.0), (-1.0, 2.0, -1.0))
# A band is a few filters that are correlated together.
_BANDS, _BAND_SIZE, _CLUES = 4, 2, 12
# Correlations lie in ±1, and log-odds spread wider.
_SHARPNESS = 3.0
_USUAL_CONTRAST = 20.0


class Seams(nn.Module):
    """Lays the goal against each side of a patch, and describes how the picture runs across the join.

    All four sides share the weights, which does the work of augmenting by rotations.
    """

    def __init__(self, depth: int, width: int) -> None:
        super().__init__()
        self.filters = nn.Conv1d(2 * depth * 3, width, kernel_size=3, bias=False)
        self.describe = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width), nn.GELU())

    def forward(self, patch: Tensor, goal: Tensor) -> Tensor:
        """Take edges `(B, 4, depth, 3, bins)`, and return `(B, 4 · width)`."""
        lines = torch.cat([patch.flip(2), goal.roll(2, dims=1)], dim=2).flatten(0, 1)
        middle = lines.mean(dim=1, keepdim=True)
        # Differences, since the lines themselves are so alike that learning to subtract them would be slow.
        changes = torch.cat([lines.diff(dim=1), _ALONG_WEIGHT * (middle - middle.mean(dim=-1, keepdim=True))], dim=1)
        responses = self.filters((lines.new_tensor(_OPPONENT_COLOURS) @ changes).flatten(1, 2))
        # In logarithms, a jump at the join is judged against the roughness beside it.
        return self.describe((responses.abs().mean(dim=-1) + _FLOOR).log()).unflatten(0, (-1, 4)).flatten(1)


class ShiftedSeams(nn.Module):
    """The same for a goal that may be lit differently, and lie up to `reach` pixels off along each axis.

    Each placement is scored by correlations between the patch's outermost lines and the goal's lines that would meet
    them. Correlations take no notice of light. Their odds are then summed over the placements.
    """

    def __init__(self, reach: int, width: int) -> None:
        super().__init__()
        self.reach, placements = reach, (reach + 1) * (2 * reach + 1)
        # Over colours, two lines and three pixels. Alike at first, so that ground which both pictures show matches.
        self.patch_filters = nn.Parameter(torch.randn(_BANDS * _BAND_SIZE, 3, 2, 3) / math.sqrt(18))
        self.goal_filters = copy.deepcopy(self.patch_filters)
        self.weigh = nn.Linear(_BANDS, _CLUES, bias=False)
        self.weigh_contrast = nn.Linear(2 * _BANDS, _CLUES)
        self.placement = nn.Parameter(torch.zeros(placements, _CLUES))
        self.odds = nn.Linear(_CLUES, _BANDS)
        self.describe = nn.Sequential(nn.Linear(4 * _BANDS, width), nn.GELU())

    def forward(self, patch: Tensor, goal: Tensor) -> Tensor:
        """Take edges `(B, 4, depth, 3, bins)`, and return `(B, 4 · width)`."""
        # Both run from the patch towards the goal.
        here, contrast = _bands(patch[:, :, :2].flip(2), self.patch_filters)
        there, goal_contrast = _bands(goal[:, :, : self.reach + 2].roll(2, dims=1), self.goal_filters)
        padded = functional.pad(here[:, :, 0] / contrast, (self.reach * _BAND_SIZE,) * 2)
        products = there @ padded.unfold(-1, here.size(-1), _BAND_SIZE).mT
        correlations = (products * (_SHARPNESS / goal_contrast[..., None])).flatten(2).mT
        contrasts = (torch.cat([contrast[..., 0], goal_contrast[..., 0]], dim=-1) / _USUAL_CONTRAST).log()
        clues = self.weigh(correlations) + self.weigh_contrast(contrasts)[:, None] + _SHARPNESS * self.placement
        odds = (_SHARPNESS * self.odds(clues.relu())).logsumexp(dim=1) - math.log(len(self.placement))
        described = self.describe(torch.cat([odds, correlations[:, self.reach], contrasts], dim=-1))
        return described.unflatten(0, (-1, 4)).flatten(1)


def _bands(edges: Tensor, filters: Tensor) -> tuple[Tensor, Tensor]:
    """Filter each two adjacent lines. Return vectors `(4 B, bands, depth − 1, size)`, and their lengths."""
    bases = map(edges.new_tensor, (_OPPONENT_COLOURS, _ACROSS, _ALONG))
    weight, lines = torch.einsum("oclt,cC,lL,tT->oCLT", filters, *bases), edges.flatten(0, 1).transpose(1, 2)
    centred = (lines - lines.mean(dim=-1, keepdim=True)).contiguous(memory_format=torch.channels_last)
    responses = functional.conv2d(centred, weight).float().permute(0, 2, 3, 1)
    bands = responses.unflatten(-1, (_BANDS, _BAND_SIZE)).permute(0, 3, 1, 2, 4).flatten(-2)
    return bands, (torch.linalg.vector_norm(bands, dim=-1).square() + bands.size(-1) * _FLOOR**2).sqrt()


class FeatureSeams(nn.Module):
    """The same for the four edges of an encoder's map, which has `size` features in all."""

    def __init__(self, size: int, width: int) -> None:
        super().__init__()
        self.size = size
        self.describe = nn.Sequential(nn.Linear(size // 2, width), nn.GELU(), nn.Linear(width, width), nn.GELU())

    def forward(self, patch: Tensor, goal: Tensor) -> Tensor:
        sides, goal_sides = (features[:, : self.size].unflatten(1, (4, -1)) for features in (patch, goal))
        return self.describe(_likeness(sides, goal_sides.roll(2, dims=1))).flatten(1)


class Sight(nn.Module):
    """Gives the log-odds, up to a constant, that the goal lies at each displacement from a patch."""

    def __init__(self, config: "GeoAgentConfig", appearance_size: int, num_offsets: int) -> None:
        super().__init__()
        width, edge_depth = config.sight_size, config.edge_depth
        encoder_edges_size = config.encoder_size if config.encoder_has_edges else 0
        self.patch = nn.Linear(appearance_size, 2 * width)
        # Alike at first, so that their difference tells unlike ground from the first step.
        self.goal = copy.deepcopy(self.patch)
        self.compare = nn.Sequential(nn.Linear(4 * width, 2 * width), nn.GELU())
        # The deeper lines are there for a goal that has moved.
        self.seam_depth = 2 if config.max_shift else edge_depth
        self.seams = Seams(self.seam_depth, width) if edge_depth else None
        self.shifted_seams = ShiftedSeams(config.max_shift, width) if config.max_shift else None
        self.feature_seams = FeatureSeams(encoder_edges_size, width) if encoder_edges_size else None
        by_side = sum(part is not None for part in (self.seams, self.shifted_seams, self.feature_seams))
        self.evidence = nn.Linear((2 + 4 * by_side) * width, num_offsets)

    def forward(self, patch: Tensor, goal: Tensor, patch_edges: Tensor, goal_edges: Tensor) -> Tensor:
        """Take standardised appearances `(B, features)` and raw pixel edges."""
        clues = [self.compare(_likeness(self.patch(patch), self.goal(goal)))]
        if self.seams is not None:
            clues.append(self.seams(patch_edges[:, :, : self.seam_depth], goal_edges[:, :, : self.seam_depth]))
        if self.shifted_seams is not None:
            clues.append(self.shifted_seams(patch_edges, goal_edges))
        if self.feature_seams is not None:
            clues.append(self.feature_seams(patch, goal))
        return _EVIDENCE_SCALE * self.evidence(torch.cat(clues, dim=-1))


def _likeness(first: Tensor, second: Tensor) -> Tensor:
    return torch.cat([(first - second).abs(), first * second], dim=-1)
