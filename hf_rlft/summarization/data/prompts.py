"""How a document and a request are written as a prompt, and how a countdown reads the request back."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from hf_rlft.errors import InputError, suggest
from hf_rlft.summarization.data.controls import ABSTRACTIVENESS, ENTITIES, LENGTH, STYLE, Controls, Request

DOCUMENT, REQUEST = "document", "request"
CHAT_PROMPT = "{document}\n\nSummarize the text above. {request}"
_SOURCE_PROMPT = "{request} Summarize: {document}"
_CAUSAL_PROMPT = "{document}\n{request} TL;DR:"
_PLACEHOLDER = re.compile(r"\{(\w+)\}")
_ANY = "any"
_VALUE = re.compile(rf"\d+|{_ANY}", re.IGNORECASE)
_NUMBERS = (LENGTH, ABSTRACTIVENESS)
_MESSAGE, _REPLY = "HF_RLFT_MESSAGE", "HF_RLFT_REPLY"


@dataclass(frozen=True)
class Prompts:
    """Writes and reads one model's prompts.

    A prompt names every control that the model has, as `any` if it is unset. The length and the abstractiveness have
    only fixed text between them and one end of the prompt, so a countdown cannot take a document's number for them.

    Attributes:
        counts_down: Whether a length bin is written as one length to aim for, and not as its range.
        template: Has `{document}`. `{request}` stands for the controls that have no placeholder of their own in it.
        chat_markup: What a chat template puts before and after the user's message. Empty for a model without one.
    """

    controls: Controls
    is_encoder_decoder: bool
    counts_down: bool
    template: str | None = None
    chat_markup: Sequence[str] = ()

    def write(self, document: str, request: Request) -> str:
        before, after = self.chat_markup or ("", "")
        return before + _filled(self._expanded, {DOCUMENT: document, **self._values(request, self.counts_down)}) + after

    def describe(self, request: Request) -> str:
        """Say what is asked for, with a length bin as its range."""
        return _filled(" ".join(self._fields.values()), self._values(request, False)) or "Summarize."

    def read(self, prompt: str) -> tuple[int | None, int | None]:
        """Return the length and the abstractiveness that a prompt asks for."""
        found = _VALUE.findall(prompt)

        def value(name: str) -> int | None:
            place = self._places.get(name, len(found))
            return int(found[place]) if -len(found) <= place < len(found) and found[place].isdigit() else None

        return value(LENGTH), value(ABSTRACTIVENESS)

    def read_entities(self, prompt: str) -> list[str]:
        """Return the entities that a prompt asks for, by the template's text on either side of them."""
        head, has_entities, tail = self._expanded.partition(f"{{{ENTITIES}}}")
        before, after = _PLACEHOLDER.split(head)[-1].split(), _PLACEHOLDER.split(tail)[0].split()
        if not (has_entities and before and after):
            return []
        # A tokenizer may change white space.
        start, end = (r"\s*".join(map(re.escape, words)) for words in (before, after))
        # The document may hold the same words, on its own side. The full stop of "Mr. Lee" does not end the list.
        skipped = ".*" if f"{{{DOCUMENT}}}" in head else ".*?"
        listed = ".*?" if _PLACEHOLDER.search(tail) else ".*"
        found = re.match(rf"{skipped}{start}({listed}){end}", prompt, re.DOTALL)
        names = found[1].strip() if found else _ANY
        return [] if names == _ANY else [name.strip() for name in names.split(",") if name.strip()]

    def check(self, reads_entities: bool = False) -> None:
        """Refuse a template that could not work."""
        names, known = _PLACEHOLDER.findall(self.template or "{document}"), [DOCUMENT, REQUEST, *self._fields]
        for name in names:
            if name not in known:
                raise InputError(f"`prompt_template` has {{{name}}}, which this model lacks. {suggest(name, known)}")
            if names.count(name) > 1:
                raise InputError(f"`prompt_template` has {{{name}}} more than once. Keep one.")
        if DOCUMENT not in names:
            raise InputError("`prompt_template` has no {document}. Write that where the document goes.")
        asked = Request(length=12, abstractiveness=3, entities=["4"], style="5")
        expected = tuple(getattr(asked, name) if name in self._fields else None for name in _NUMBERS)
        if self.counts_down and self.read(self.write("6 7", asked)) != expected:
            raise InputError(
                "`prompt_template`: the countdown cannot find the request in it. Put {request}, {length} and "
                "{abstractiveness} before or after all of {document}, {style} and {entities}, and keep them apart from "
                "digits and other placeholders. Or set `request_input: prefix`."
            )
        named = Request(entities=["Mr. Lee", "Ben"])
        if reads_entities and ENTITIES in self._fields and self.read_entities(self.write("6", named)) != named.entities:
            raise InputError(
                "`prompt_template`: `copy_gate` cannot find the entities in it. Put fixed text on both sides of "
                "{entities}, as in `Mention: {entities}. Summarize: {document}`."
            )

    @cached_property
    def _fields(self) -> dict[str, str]:
        """Each of the model's controls by its placeholder, as `{request}` writes it."""
        unit = self.controls.unit_name.capitalize()
        labels = {LENGTH: unit, ABSTRACTIVENESS: "Paraphrase", STYLE: "Style", ENTITIES: "Mention"}
        return {name: f"{label}: {{{name}}}." for name, label in labels.items() if self.controls.takes(name)}

    @cached_property
    def _expanded(self) -> str:
        """The template, with a placeholder for each control in place of `{request}`."""
        template = self.template or (_SOURCE_PROMPT if self.is_encoder_decoder else _CAUSAL_PROMPT)
        template = template if "{request}" in template else f"{{request}} {template}"
        fields = [field for name, field in self._fields.items() if f"{{{name}}}" not in template]
        if not fields:
            return re.sub(r"\{request\} ?| ?\{request\}$", "", template)
        # The length is outermost.
        is_first = template.find("{request}") < template.find("{document}")
        return template.replace("{request}", " ".join(fields if is_first else reversed(fields)))

    @cached_property
    def _places(self) -> dict[str, int]:
        """Which of a prompt's numbers each control is. Below 0, that is counted from the end."""
        before, after = self.chat_markup or ("", "")
        places = {}
        for name in self._fields.keys() & _NUMBERS:
            head, _, tail = self._expanded.partition(f"{{{name}}}")
            head, tail = (_filled(side, dict.fromkeys(_NUMBERS, "0")) for side in (head, tail))
            if not _PLACEHOLDER.search(head):
                places[name] = len(_VALUE.findall(before + head))
            elif not _PLACEHOLDER.search(tail):
                places[name] = -1 - len(_VALUE.findall(tail + after))
        return places

    def _values(self, request: Request, as_one_length: bool) -> dict[str, str]:
        length = str(request.length or _ANY)
        if request.length_bin is not None and not as_one_length:
            length = self.controls.length_labels()[request.length_bin]
        return {
            LENGTH: length,
            ABSTRACTIVENESS: _ANY if request.abstractiveness is None else str(request.abstractiveness),
            STYLE: request.style or _ANY,
            ENTITIES: ", ".join(request.entities) or _ANY,
        }


def _filled(template: str, values: dict[str, str]) -> str:
    """Unlike `str.format`, this leaves other braces as they are."""
    return _PLACEHOLDER.sub(lambda found: values.get(found[1], found[0]), template)


def read_chat_template(tokenizer: PreTrainedTokenizerBase, system_prompt: str | None) -> tuple[list[str], str | None]:
    """Return the text before and after a user's message, and the special token that ends the reply, if one does."""
    special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    for token in special:
        if token in (system_prompt or ""):
            raise InputError(f"`system_prompt` holds {token}, which is a control token of the model. Remove it.")
    messages = [{"role": "system", "content": system_prompt}] if system_prompt else []
    messages.append({"role": "user", "content": _MESSAGE})
    advice = "Remove `system_prompt`, or set" if system_prompt else "Set"
    try:
        # A model that can reason first is asked not to, since the references hold no reasoning.
        asked = tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True, enable_thinking=False
        )
        answered = tokenizer.apply_chat_template([*messages, {"role": "assistant", "content": _REPLY}], tokenize=False)
    except (TemplateError, TypeError, ValueError) as error:
        raise InputError(f"The model's chat template fails: {error}. {advice} `use_chat_template: false`.") from None
    if asked.count(_MESSAGE) != 1 or (system_prompt or "").strip() not in asked:
        raise InputError(f"The model's chat template drops or repeats a message. {advice} `use_chat_template: false`.")
    closing = answered.partition(_REPLY)[2].lstrip()
    return asked.split(_MESSAGE), max(filter(closing.startswith, special), key=len, default=None)
