"""Settings of the GRPO trainer."""

from dataclasses import dataclass, field

import trl


@dataclass
class GRPOConfig(trl.GRPOConfig):
    """TRL's `GRPOConfig`, with one more field. The trainer takes TRL's own as well."""

    fast_path: bool = field(
        default=True,
        metadata={"help": "Whether to read each prompt once for its whole group. Turn it off to compare."},
    )
