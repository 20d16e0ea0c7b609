"""A user's text stays text, and a tokenizer that cannot be used is refused with the fix."""

from functools import cache

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from hf_rlft.data.textfiles import looks_like_file
from hf_rlft.errors import InputError
from hf_rlft.tokens import text
from hf_rlft.tokens.text import TextTokenizer, learn_tokenizer, load_tokenizer
from tests import tiny

LETTERS = "abcdefghijklmnopqrstuvwxyz<>/_3[]"
CONTROLS = ["<eos>", "</s>", "<pad>", "[SEP]", "<code_3>"]


@cache
def tokenizers(kind):
    if kind == "bpe":
        made = learn_tokenizer(["a b <eos> ab"], lowercase=False)
    elif kind == "unigram":
        # As in T5's, the control tokens are pieces of the vocabulary, with the best scores.
        pieces = [(piece, 0.0) for piece in ("<pad>", "</s>", "<unk>")] + [(x, -5.0) for x in f"▁{LETTERS}SEP"]
        made = transformers.T5Tokenizer(pieces, extra_ids=0)
    else:
        pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *LETTERS, *(f"##{x}" for x in LETTERS)]
        made = transformers.BertTokenizer({piece: number for number, piece in enumerate(pieces)})
    made.add_tokens(["<code_3>", "abba"])
    return made, TextTokenizer(made, ["<code_3>"])


@pytest.mark.parametrize("kind", ["bpe", "unigram", "wordpiece"])
@given(st.lists(st.sampled_from([*CONTROLS, "a", "abba", " ", "<", "s>"]), max_size=6).map("".join))
def test_text_keeps_its_characters_and_only_markup_gives_control_tokens(kind, written):
    tokenizer, reader = tokenizers(kind)

    [ids] = reader.ids([written], add_special_tokens=False)

    assert not {*tokenizer.all_special_ids, tokenizer.convert_tokens_to_ids("<code_3>")} & set(ids)
    assert tokenizer.decode(ids).replace(" ", "").lower().removeprefix("##") == written.replace(" ", "").lower()
    assert reader.ids([reader.markup(written)]) == tokenizer([written])["input_ids"]


@pytest.mark.parametrize("kind", ["bpe", "unigram", "wordpiece"])
def test_ordinary_pairs_are_padded_and_cut_as_by_the_tokenizer_itself(kind):
    (tokenizer, reader), sides = tokenizers(kind), (["abba é <b>", ""], ["b a b a b a b", "a"])
    options = {"padding": True, "truncation": True, "max_length": 12, "return_offsets_mapping": True}

    assert dict(reader(*sides, **options)) == dict(tokenizer(*sides, **options))


def test_a_tokenizer_written_in_python_spells_text_and_refuses_what_it_cannot_keep_apart():
    reader = TextTokenizer(transformers.ByT5Tokenizer(extra_ids=0))

    assert reader.ids(["</s>"], add_special_tokens=False) == [[byte + 3 for byte in b"</s>"]]
    assert reader.ids([reader.markup("</s>")], add_special_tokens=False) == [[1]]
    with pytest.raises(InputError, match="holds <pad>"):
        reader.ids(["<pad>" + reader.markup("</s>")])


def test_a_sentencepiece_model_names_the_libraries_that_read_it(tmp_path, monkeypatch):
    transformers.DebertaV2Config().save_pretrained(tmp_path)
    (tmp_path / "spm.model").write_bytes(b"unread")
    monkeypatch.setattr(text, "find_spec", lambda name: None)

    with pytest.raises(InputError, match=r"own\.key: .*`pip install sentencepiece protobuf`"):
        load_tokenizer(tmp_path, "own.key")


@pytest.mark.parametrize("kind", ["llama", "mistral", "t5", "gemma2", "bloom"])
def test_a_model_saved_without_its_tokenizer_is_not_blamed_on_a_library(kind, tmp_path):
    transformers.AutoConfig.for_model(kind).save_pretrained(tmp_path)

    with pytest.raises(InputError, match="has no vocabulary"):
        load_tokenizer(tmp_path)


def test_a_broken_tokenizer_file_is_refused(tmp_path):
    tiny.tokenizer().save_pretrained(tmp_path)
    (tmp_path / "tokenizer.json").write_text("{}")

    with pytest.raises(InputError, match=r"own\.key: .*cannot be loaded"):
        load_tokenizer(tmp_path, "own.key")


def test_a_files_name_is_told_from_a_sentence():
    names = ["prompts.txt", "prompts.txtt", "my notes.DOCX", "./prompts", "~/a b c d/e.csv", "texts/", "C:\\prompts"]
    texts = ["walk", "walk/run", "jump.", "a person walks.", "3.5", "他走了.ok", "Ada: hi\nBen: a.txt", "x" * 9999, ""]

    assert all(looks_like_file(name, is_document=True) for name in names)
    assert not any(map(looks_like_file, texts))
    assert looks_like_file("I have sent you notes.txt") and not looks_like_file("I have sent you notes.txt", True)
