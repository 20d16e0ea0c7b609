"""Tiny random models, and a tokenizer for them."""

import torch
import transformers
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = ["<eos>", "<pad>", "<unk>", *(f"w{number}" for number in range(29))]
EOS, PAD = 0, 1

_COMMON = {"vocab_size": len(WORDS), "bos_token_id": None, "eos_token_id": EOS, "pad_token_id": PAD}
_SHAPE = {
    **_COMMON,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    # Large enough that attention is far from uniform, so that a wrong mask or position shows.
    "initializer_range": 0.2,
}
_NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
_GPT = {**_COMMON, **_NO_DROPOUT, "n_embd": 32, "n_layer": 2, "n_head": 4, "initializer_range": 0.2}
_WINDOWS = {"head_dim": 8, "sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
CONFIGS = {
    "llama": ("llama", _SHAPE),
    "qwen3": ("qwen3", {**_SHAPE, "head_dim": 16, "tie_word_embeddings": True}),
    "gemma2": ("gemma2", {**_SHAPE, **_WINDOWS, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0}),
    "gemma3": ("gemma3_text", {**_SHAPE, **_WINDOWS}),
    "gpt2": ("gpt2", _GPT),
    "mistral": ("mistral", {**_SHAPE, "sliding_window": 5}),
    "granite": ("granite", {**_SHAPE, "logits_scaling": 3.0}),
    "cohere": ("cohere", {**_SHAPE, "logit_scale": 0.5}),
    "phi": ("phi", _SHAPE),
    "mixtral": ("mixtral", {**_SHAPE, "num_local_experts": 2, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.1}),
    "opt": ("opt", {**_SHAPE, "ffn_dim": 64, "word_embed_proj_dim": 32, "dropout": 0.0, "init_std": 0.2}),
    "bloom": ("bloom", {**_COMMON, "hidden_size": 32, "n_layer": 2, "n_head": 4, "initializer_range": 0.2}),
}
_STARTS = {**_COMMON, "decoder_start_token_id": PAD}
_T5 = {**_STARTS, "d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4, "dropout_rate": 0.0}
_BART = {
    f"{side}_{key}": n
    for side in ("encoder", "decoder")
    for key, n in [("layers", 2), ("attention_heads", 4), ("ffn_dim", 64)]
}
_BART |= {
    **_STARTS,
    "d_model": 32,
    "dropout": 0.0,
    "init_std": 0.2,
    "decoder_start_token_id": EOS,
    "scale_embedding": True,
}
SEQ2SEQ = {
    "t5": ("t5", _T5),
    "flan": ("t5", {**_T5, "feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
    "bart": ("bart", _BART),
    "pegasus": ("pegasus", _BART),
}
FAST = ["llama", "qwen3", "gemma2", "gemma3", "gpt2", "mistral", "granite", "cohere", "phi"]


def tokenizer():
    backend = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    made = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<eos>", pad_token="<pad>", unk_token="<unk>", padding_side="left"
    )
    made.chat_template = (
        "{% for m in messages %}w27 {{ m.content }} <eos> {% endfor %}{% if add_generation_prompt %}w27{% endif %}"
    )
    return made


def model(name="llama", **changes):
    kind, settings = (CONFIGS | SEQ2SEQ)[name]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **{**settings, **changes})
    if name in SEQ2SEQ:
        made = transformers.AutoModelForSeq2SeqLM.from_config(config)
        if hasattr(made, "final_logits_bias"):
            made.final_logits_bias.normal_()
        return made
    return transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="eager" if name == "gemma2" else None
    )


def with_lora(base, **changes):
    """Add an adapter that has already moved from zero, as a trained one has."""
    torch.manual_seed(1)
    task = "SEQ_2_SEQ_LM" if base.config.is_encoder_decoder else "CAUSAL_LM"
    adapted = get_peft_model(base, LoraConfig(r=4, task_type=task, **{"target_modules": "all-linear", **changes}))
    return disturb(adapted)


def disturb(adapted):
    with torch.no_grad():
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter.add_(0.05 * torch.randn_like(parameter))
    return adapted


def save_encoder(folder, kind=transformers.BertModel, **changes):
    """Save a BERT whose tokens are letters, and return its path."""
    letters = [*"abcdefghijklmnopqrstuvwxyz"]
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{letter}" for letter in letters)]
    transformers.BertTokenizer({token: number for number, token in enumerate(vocabulary)}).save_pretrained(folder)
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    torch.manual_seed(0)
    kind(
        transformers.BertConfig(vocab_size=len(vocabulary), initializer_range=0.5, **shape, **changes)
    ).save_pretrained(folder)
    return str(folder)


def save_nli(folder, labels=("neutral", "ENTAILMENT", "contradiction")):
    return save_encoder(folder, transformers.BertForSequenceClassification, id2label=dict(enumerate(labels)))
