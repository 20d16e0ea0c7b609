"""Settings of the weighted SFT trainer."""

from dataclasses import dataclass, field

import trl


@dataclass
class WeightedSFTConfig(trl.SFTConfig):
    """TRL's `SFTConfig`, with the rules that turn a dataset's scores into sample weights."""

    use_sample_weights: bool = field(
        default=True,
        metadata={"help": "Whether to weigh each sample by its `sample_weight`, else `reward`, else `advantage`."},
    )
    reward_clip: float = field(default=5.0, metadata={"help": "Scores are clipped to ± this. 0 is off."})
    normalize_reward: bool = field(
        default=False, metadata={"help": "Whether to z-score the clipped scores within each batch."}
    )
    min_sample_weight: float = field(default=0.05, metadata={"help": "The least weight that a sample gets."})
