"""What one patch says about where the goal lies."""

import copy

import torch
from torch import Tensor, nn
from torch.nn import functional

# Brightness, and two differences of colour, which are much smoother in a photograph.
_OPPONENT_COLOURS = ((1 / 3, 1 / 3, 1 / 3), (1.0, 0.0, -1.0), (0.5, -1.0, 0.5))
# In grey levels. It keeps the logarithm finite on flat ground.
_FLOOR = 0.05
# A picture varies more along a whole side than from one line to the next.
_ALONG_WEIGHT = 0.3
_COARSE_BINS = 4
# A seam that fits is worth many nats, which would take long to reach from weights of the usual size.
_EVIDENCE_SCALE = 3.0
EDGE_SUMMARY_SIZE = 4 * 3 * (_COARSE_BINS + 1)


def summarize_edges(edges: Tensor) -> Tensor:
    """Return the coarse colours and the roughness of each side. `edges` has shape `(..., 4, depth, 3, bins)`."""
    lines = edges[..., 0, :, :]
    colours = functional.adaptive_avg_pool1d(lines.reshape(-1, 1, lines.size(-1)), _COARSE_BINS)
    roughness = lines.diff(dim=-1).abs().mean(dim=-1, keepdim=True).log1p()
    return torch.cat([colours.view(*lines.shape[:-1], _COARSE_BINS), roughness], dim=-1).flatten(-3)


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
    """Gives the log-odds, up to a constant, that the goal lies at each displacement from a patch.

    Args:
        encoder_edges_size: How many of an appearance's first features are the edges of an encoder's map.
    """

    def __init__(
        self, appearance_size: int, encoder_edges_size: int, edge_depth: int, width: int, num_offsets: int
    ) -> None:
        super().__init__()
        self.patch = nn.Linear(appearance_size, 2 * width)
        # Alike at first, so that their difference tells unlike ground from the first step.
        self.goal = copy.deepcopy(self.patch)
        self.compare = nn.Sequential(nn.Linear(4 * width, 2 * width), nn.GELU())
        self.seams = Seams(edge_depth, width) if edge_depth else None
        self.feature_seams = FeatureSeams(encoder_edges_size, width) if encoder_edges_size else None
        self.evidence = nn.Linear((2 + 4 * bool(edge_depth) + 4 * bool(encoder_edges_size)) * width, num_offsets)

    def forward(self, patch: Tensor, goal: Tensor, patch_edges: Tensor, goal_edges: Tensor) -> Tensor:
        """Take standardised appearances `(B, features)` and raw pixel edges."""
        clues = [self.compare(_likeness(self.patch(patch), self.goal(goal)))]
        if self.seams is not None:
            clues.append(self.seams(patch_edges, goal_edges))
        if self.feature_seams is not None:
            clues.append(self.feature_seams(patch, goal))
        return _EVIDENCE_SCALE * self.evidence(torch.cat(clues, dim=-1))


def _likeness(first: Tensor, second: Tensor) -> Tensor:
    return torch.cat([(first - second).abs(), first * second], dim=-1)
