"""A tokenizer by which a random model calls tools, and an environment for it."""

from datasets import Dataset

from tests import tiny

TEMPLATE = (
    "{% for m in messages %}w27 {{ m.content }} {% for c in m.tool_calls or [] %}w26 {{ c.function.name }} "
    "{{ c.function.arguments }} {% endfor %}<eos> {% endfor %}{% if add_generation_prompt %}w27{% endif %}"
)
SYSTEM = {"role": "system", "content": "w3 w1 w4 w1 w5 w9 w2 w6 w5 w3"}
# Each turn is cut at 5 tokens, and the last may be cut again by what is left of the 22.
SETTINGS = {"max_completion_length": 22, "generation_kwargs": {"max_new_tokens": 5}, "max_tool_calling_iterations": 2}


def look_up(word: int) -> str:
    """Look up a word.

    Args:
        word: Its number.
    """
    return " ".join([f"w{word % 20}"] * (1 + word % 3))


class Shelf:
    def reset(self, **columns):
        self.calls = 0

    def look_up(self, word: int) -> str:
        """Look up a word.

        Args:
            word: Its number.
        """
        self.calls += 1
        return look_up(word + self.calls)


def arguments(prompts, with_environment=False):
    """Return a trainer's arguments. A turn calls the tool unless its first token is a multiple of 4."""
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template, tokenizer.response_template = TEMPLATE, {"fields": {}}

    def parse_response(ids, **context):
        call = {"type": "function", "function": {"name": "look_up", "arguments": {"word": ids[0]}}}
        return {"role": "assistant", "content": tokenizer.decode(ids), **({"tool_calls": [call]} if ids[0] % 4 else {})}

    tokenizer.parse_response = parse_response
    dataset = Dataset.from_dict({"prompt": [[SYSTEM, {"role": "user", "content": text}] for text in prompts]})
    tools = {"environment_factory": Shelf} if with_environment else {"tools": [look_up]}
    return {"processing_class": tokenizer, "train_dataset": dataset, **tools}
