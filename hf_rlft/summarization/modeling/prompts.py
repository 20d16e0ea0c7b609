"""How a request is written beside a document.

The request stands at the prompt's start for an encoder-decoder, and at its end for a causal LM, with the length
outermost. It names every control that the model has, so a countdown cannot take words of the document for it.
"""

import re
from dataclasses import dataclass, replace

from hf_rlft.summarization.controls import ABSTRACTIVENESS, ENTITIES, LENGTH, LENGTH_BIN, STYLE, Controls, Request

_ANY = "any"


@dataclass(frozen=True)
class Prompts:
    """Writes and reads one model's prompts.

    Attributes:
        counts_down: Whether a length bin is written as one length to aim for, and not as its range.
    """

    controls: Controls
    is_encoder_decoder: bool
    counts_down: bool

    def write(self, document: str, request: Request) -> str:
        if self.is_encoder_decoder:
            return " ".join([*self._fields(request), "Summarize:", document])
        return f"{document}\n" + " ".join([*reversed(self._fields(request)), "TL;DR:"])

    def describe(self, request: Request) -> str:
        """Say what is asked for, with a length bin as its range."""
        return " ".join(replace(self, counts_down=False)._fields(request))

    def _fields(self, request: Request) -> list[str]:
        names, words = self.controls.names, str(request.length or _ANY)
        if request.length_bin is not None and not self.counts_down:
            words = self.controls.length_labels()[request.length_bin]
        fields = {
            f"Words: {words}.": LENGTH in names or LENGTH_BIN in names,
            f"Paraphrase: {_ANY if request.abstractiveness is None else request.abstractiveness}.": ABSTRACTIVENESS
            in names,
            f"Style: {request.style or _ANY}.": STYLE in names,
            f"Mention: {', '.join(request.entities) or _ANY}.": ENTITIES in names,
        }
        return [text for text, is_control in fields.items() if is_control]

    def read(self, end_of_prompt: str) -> tuple[int | None, int | None]:
        """Return the length and the abstractiveness that the request's end of a prompt asks for."""

        def value(label: str, is_control: bool) -> int | None:
            found = re.findall(rf"{label} ?: ?(\d+|{_ANY})", end_of_prompt, re.IGNORECASE) if is_control else []
            text = found[0 if self.is_encoder_decoder else -1] if found else _ANY
            return None if text == _ANY else int(text)

        names = self.controls.names
        return value("Words", LENGTH in names or LENGTH_BIN in names), value("Paraphrase", ABSTRACTIVENESS in names)
