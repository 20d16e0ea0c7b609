"""Keeping account of what a reader cannot use, so that nothing is dropped unsaid."""

import logging
from typing import Any

from hf_rlft.errors import unusable
from hf_rlft.motion.data.skeleton import Skeleton, skeleton_of

logger = logging.getLogger(__name__)


class Omissions:
    def __init__(self) -> None:
        self.invalid: list[str] = []
        self._wrong_length: list[str] = []

    def fits(self, name: str, motion: Any) -> bool:
        """Return whether features or joints have a length that their skeleton's protocol keeps, and note it if not."""
        if not (fits := len(motion) in skeleton_of(motion).frame_counts):
            self._wrong_length.append(f"{name} ({len(motion)})")
        return fits

    def refuse_invalid(self, skip: bool = False) -> None:
        if self.invalid and skip:
            logger.warning("Skipped %d of the clips, which cannot be used.", len(self.invalid))
        elif self.invalid:
            # Files of one rig share the long advice that follows a message's first line.
            shown, advised = [], set()
            for message in self.invalid:
                first_line, _, advice = message.partition("\n")
                shown.append(first_line.partition(". ")[0] if advice and advice in advised else message)
                advised.add(advice)
            raise unusable("clips", shown)

    def lines(self, skeleton: Skeleton, advice: str = "") -> list[str]:
        if not self._wrong_length:
            return list(self.invalid)
        lengths = f"{skeleton.frame_counts[0]} to {skeleton.frame_counts[-1]} frames long"
        names = ", ".join(self._wrong_length)
        reason = f"not {lengths}, as {skeleton.name}'s protocol asks"
        return [*self.invalid, f"{len(self._wrong_length)} {reason}: {names}{advice}"]
