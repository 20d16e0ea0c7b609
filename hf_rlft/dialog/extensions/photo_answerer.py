"""A vision-language model in the answerer's seat, so that bots which read no pixels can play about a photograph."""

from typing import Any

import torch
from accelerate import PartialState
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from hf_rlft.errors import InputError

_ANSWER = "{}? Answer with one word or number."
_DESCRIBE = "Describe this picture in one short sentence."
# Not the description, by which the pictures are known: that would give the game away before any question.
_CAPTION = "What does this picture show? Answer in a few words."
_MOST_ANSWER_TOKENS, _MOST_CAPTION_TOKENS, _MOST_DESCRIPTION_TOKENS = 8, 16, 32


class PhotoAnswerer:
    """Any `image-text-to-text` model with a chat template. It answers each question by itself, greedily."""

    def __init__(self, name: str) -> None:
        try:
            self.processor: Any = AutoProcessor.from_pretrained(name, trust_remote_code=False)
            dtype = torch.float32 if PartialState().device.type == "cpu" else "auto"
            model = AutoModelForImageTextToText.from_pretrained(name, dtype=dtype, trust_remote_code=False)
        except (ImportError, OSError, ValueError) as error:
            raise InputError(
                f"answerer: '{name}' cannot be loaded ({str(error).strip().splitlines()[0]}). "
                "Name an image-text-to-text model, such as HuggingFaceTB/SmolVLM-256M-Instruct."
            ) from None
        if not self.processor.chat_template:
            raise InputError(f"answerer: '{name}' has no chat template. Name its instruct version.")
        self.model = model.eval().to(PartialState().device)

    def answer(self, photo: Image.Image, question: str) -> str:
        return self._reply(photo, _ANSWER.format(question.capitalize()), _MOST_ANSWER_TOKENS) or "i can't tell"

    def caption(self, photo: Image.Image) -> str:
        return self._reply(photo, _CAPTION, _MOST_CAPTION_TOKENS)

    def describe(self, photo: Image.Image) -> str:
        return self._reply(photo, _DESCRIBE, _MOST_DESCRIPTION_TOKENS)

    def _reply(self, photo: Image.Image, text: str, most_tokens: int) -> str:
        for token in self.processor.tokenizer.all_special_tokens:
            text = text.replace(token, " ")
        chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": text}]}]
        prompt = self.processor.apply_chat_template(chat, add_generation_prompt=True)
        # Tiles would multiply the time by up to 17, for detail that such questions do not need.
        whole = {"do_image_splitting": False} if hasattr(self.processor.image_processor, "do_image_splitting") else {}
        inputs = self.processor(images=[photo], text=[prompt], return_tensors="pt", **whole)
        output = self.model.generate(
            **inputs.to(self.model.device, self.model.dtype), max_new_tokens=most_tokens, do_sample=False
        )
        new = output[0, 0 if self.model.config.is_encoder_decoder else inputs["input_ids"].size(1) :]
        return " ".join(self.processor.decode(new, skip_special_tokens=True).split()).rstrip(". ")
