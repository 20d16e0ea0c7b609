import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from rouge_score.rouge_scorer import RougeScorer

from hf_rlft import Reward
from hf_rlft.errors import InputError
from hf_rlft.rewards.rouge import rouge
from hf_rlft.rewards.text_models import BERTScore, Entailment, SentenceSimilarity, _greedy_f1
from tests import tiny

TEXTS, OTHERS = ["a cat", "the dog ran far away", "a cat", "x"], ["a cat", "dogs run", "the sea", "x y z"]
WORDS = ["The", "cats", "cat's", "cat’s", "running,", "runs", "12", "a_b", "was", "m²", "1️⃣", "—"]
english = st.lists(st.sampled_from(WORDS), max_size=8).map(" ".join)


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return tiny.save_encoder(tmp_path_factory.mktemp("encoder"))


def test_rouge_l_by_hand_and_in_other_scripts():
    assert rouge("the cat lay on the mat today", "the cat sat on the mat") == pytest.approx(10 / 13)
    assert rouge("кот спит", "кот ест") == 0.5
    assert rouge("", "a cat") == 0


@pytest.mark.parametrize(
    ("text", "reference", "expected"),
    [
        # Three words of four are shared in each.
        ("我们明天去北京。", "我们今天去北京。", 0.75),
        ("東京の図書館です。", "大阪の図書館です。", 0.75),
        ("ฉันชอบกินข้าว", "เขาชอบกินข้าว", 0.75),
        ("राम किताब पढ़ता है।", "राम अखबार पढ़ता है।", 0.75),
        ("ذهب أحمد إلى المدرسة.", "ذهب أحمد إلى السوق.", 0.75),
        ("Herr Müller mag Käse.", "Herr Möller mag Käse.", 0.75),
        # These have the same consonants.
        ("किताब", "कातिब", 0),
        ("كَتَبَ", "كُتُب", 0),
        ("Ka\N{COMBINING DIAERESIS}se", "KÄSE", 1),
    ],
)
def test_rouge_counts_the_words_of_any_script(text, reference, expected):
    assert rouge(text, reference) == rouge(text, reference, "rouge1") == expected


@given(english, english, st.sampled_from(["rouge1", "rouge2", "rougeL"]))
def test_rouge_is_the_librarys_on_english(text, reference, kind):
    assert rouge(text, reference, kind) == RougeScorer([kind], use_stemmer=True).score(reference, text)[kind].fmeasure


@pytest.mark.parametrize("kind", [SentenceSimilarity, BERTScore])
def test_a_text_matches_itself_and_a_batch_changes_no_score(kind, encoder):
    scorer = kind(encoder)

    scores = scorer(TEXTS, OTHERS)

    assert scores[0] == pytest.approx(1) and max(scores[1:]) < 0.999
    assert scores == pytest.approx([scorer([a], [b])[0] for a, b in zip(TEXTS, OTHERS, strict=True)], abs=1e-5)


def test_bertscore_matches_greedily_and_rescales(encoder):
    first, second = torch.tensor([[1.0, 0], [0, 1]]), torch.tensor([[1.0, 0], [0.6, -0.8]])
    both, only_first = torch.tensor([True, True]), torch.tensor([True, False])

    # Precision (1 + 0) / 2. Recall (1 + 0.6) / 2, or 1 where the second token is only a mark.
    assert _greedy_f1(first, both, second, both) == pytest.approx(0.8 / 1.3)
    assert _greedy_f1(first, both, second, only_first) == pytest.approx(2 / 3)
    [raw] = BERTScore(encoder, layer=1)(["a cat"], ["a dog"])
    assert BERTScore(encoder, layer=1, baseline=0.5)(["a cat", ""], ["a dog"] * 2) == pytest.approx([2 * raw - 1, -1])
    with pytest.raises(InputError, match="layer 3"):
        BERTScore(encoder, layer=3)


def test_entailment_is_found_by_its_name(tmp_path):
    orders = [("entailment", "b", "c"), ("a", "Entailment", "c"), ("a", "b", "ENTAILMENT")]

    shares = [Entailment(tiny.save_nli(tmp_path / order[0] / order[1], order))(TEXTS, OTHERS) for order in orders]

    # The weights are the same each time, so these are the three classes of one model.
    assert torch.tensor(shares).sum(dim=0).tolist() == pytest.approx([1] * 4)
    with pytest.raises(InputError, match="NLI"):
        Entailment(tiny.save_nli(tmp_path / "unnamed", ("LABEL_0", "LABEL_1")))


@given(st.lists(st.lists(st.sampled_from("abcde"), max_size=6), max_size=6), st.integers(0, 4))
def test_a_cache_counts_what_it_saves_and_changes_no_score(calls, size):
    scored = []
    reward = Reward(
        lambda completions: [scored.append(x) or ord(x) for x in completions], columns=["completions"], cache_size=size
    )

    for batch in calls:
        assert reward(batch, batch) == [ord(text) for text in batch]

    hits, misses, held = reward.cache_info()
    assert (misses, hits + misses, held) == (len(scored), sum(map(len, calls)), min(size, len(set(scored))))
    reward.reset_cache(keep_scores=True)
    assert reward.cache_info() == (0, 0, held)
    reward.reset_cache()
    assert reward.cache_info() == (0, 0, 0)
