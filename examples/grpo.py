"""GRPO with a reward and a cost, on a tiny model that needs no download: `python examples/grpo.py OUT_DIR`.

The reward asks the model to repeat its prompt's word. The cost keeps its answers short.
"""

import sys

from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, set_seed

import hf_rlft
from hf_rlft import Cost, GRPOConfig, GRPOTrainer

WORDS = ["red", "green", "blue", "black"]
output_dir = sys.argv[1]
set_seed(0)

# With a real model, pass its name as `model`, and leave out the tokenizer.
vocabulary = {word: number for number, word in enumerate(["<eos>", "say", *WORDS])}
backend = Tokenizer(models.WordLevel(vocabulary, unk_token="<eos>"))
backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>", pad_token="<eos>")
sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
model = LlamaForCausalLM(LlamaConfig(vocab_size=len(vocabulary), bos_token_id=None, eos_token_id=0, **sizes))

prompts = Dataset.from_list([{"prompt": f"say {word}", "word": word} for word in WORDS * 16])


def repeats(completions, word, **columns):
    return [float(text.split()[:1] == [wanted]) for text, wanted in zip(completions, word, strict=True)]


def words(completions, **columns):
    return [len(text.split()) for text in completions]


trainer = GRPOTrainer(
    model=model,
    processing_class=tokenizer,
    reward_funcs=[repeats],
    costs=[Cost(words, limit=1.5)],
    train_dataset=prompts,
    eval_dataset=prompts,
    args=GRPOConfig(
        output_dir,
        max_steps=80,
        learning_rate=5e-3,
        per_device_train_batch_size=64,
        per_device_eval_batch_size=256,
        max_completion_length=6,
        save_strategy="no",
        logging_strategy="no",
        bf16=False,
    ),
)
before = trainer.evaluate()
trainer.train()
after = trainer.evaluate()
trainer.save_model(output_dir)

for name in ("eval_reward", "eval_costs/words/mean"):
    print(f"{name} on new samples: {before[name]:.2f} before, {after[name]:.2f} after")
print("say blue:", hf_rlft.load(output_dir)("say blue", max_new_tokens=6))
