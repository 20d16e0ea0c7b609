"""The two trainers, with a test for each fault of the published training code that is not in `test_rules`."""

import json

import pytest
import torch
from pytest import approx
from torch.testing import assert_close

from hf_rlft.dialog import (
    DialogRLConfig,
    DialogRLTrainer,
    DialogSFTConfig,
    DialogSFTTrainer,
    Vocabulary,
    collate_dialogs,
    rewards,
)
from hf_rlft.dialog.data.dataset import mean_region, real_regions
from hf_rlft.dialog.data.tokens import ANSWERER, BOTS, QUESTIONER, first_rounds, join_turns, pad
from hf_rlft.dialog.evaluation.answers import measure_answers, score_by_head
from hf_rlft.dialog.extensions.lookahead import lookahead_rewards
from hf_rlft.dialog.extensions.ranking_head import Distractors
from hf_rlft.dialog.modeling.play import play
from hf_rlft.dialog.rewards import count_questions
from hf_rlft.tokens.text import learn_tokenizer
from tests.dialog.worlds import ROUNDS, bots_and_corpus, splits

PLACES = list(range(8))
NO_CONCERNS = {"diversity_coef": 0, "informativity_coef": 0}


@pytest.fixture
def make(tmp_path):
    def trainer(kind=DialogRLTrainer, shape=None, **settings):
        config = DialogRLConfig if kind is DialogRLTrainer else DialogSFTConfig
        defaults = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "save_strategy": "no"}
        defaults |= {"most_human_rounds": 0, "feature_weight": 0} if kind is DialogRLTrainer else {}
        bots, _ = bots_and_corpus(**shape or {})
        return kind(bots, config(output_dir=str(tmp_path), **defaults | settings), train_dataset=splits()["train"])

    return trainer


class Step:
    """One loss, with what the model read and gave. `weights` are what it multiplies each log-probability by."""

    def __init__(self, trainer):
        def keep(module, inputs, output):
            (self.tokens, self.regions), self.output = inputs[:2], output
            output.log_probs.retain_grad()

        trainer.model.train().register_forward_hook(keep)
        self.batch = trainer.prepare_batch(collate_dialogs([trainer.train_dataset[place] for place in PLACES]), 0)
        self.loss = trainer.compute_loss(trainer.model, self.batch)
        self.loss.backward()
        self.weights = -self.output.log_probs.grad * len(PLACES)
        at_ends = self.weights.gather(1, self.output.layout.ends)
        self.by_bot = at_ends[:, 1::2], at_ends[:, 2::2]
        self.task = 4.88 * rewards.task_rewards(rewards.feature_errors(self.output.guesses, mean_region(self.regions)))
        seen = self.output.attention, real_regions(self.regions)
        self.diversity, self.informativity = rewards.diversity_rewards(*seen), rewards.informativity_rewards(*seen)


@pytest.mark.parametrize("bot", [QUESTIONER, ANSWERER])
def test_fault_2_each_bot_gets_its_own_concern_rewards_and_a_round_only_its_own(make, bot):
    trainer = make(**{BOTS[bot]: {"diversity_coef": 2, "informativity_coef": 3}, BOTS[1 - bot]: NO_CONCERNS})

    step = Step(trainer)

    assert step.diversity.any() and step.informativity.any()
    assert_close(step.by_bot[bot], step.task + 2 * step.diversity + 3 * step.informativity)
    assert_close(step.by_bot[1 - bot], step.task)


def test_fault_3_each_baseline_follows_its_bots_whole_reward(make):
    trainer = make(questioner=NO_CONCERNS, answerer={"diversity_coef": 2, "informativity_coef": 0})
    trainer.baselines = [1.0, -1.0]

    step = Step(trainer)

    own = step.task, step.task + 2 * step.diversity
    assert trainer.baselines == approx([(8 + own[0].mean().item()) / 9, (-8 + own[1].mean().item()) / 9], abs=1e-5)
    assert_close(step.by_bot, (own[0] - 1, own[1] + 1))


def test_fault_4_the_last_round_earns_a_reward_and_the_human_ones_are_imitated(make):
    trainer = make(most_human_rounds=ROUNDS - 1, questioner={"diversity_coef": 0, "informativity_coef": 1})

    step = Step(trainer)

    assert step.task[:, -1].abs().min() > 0
    # Regions that the human rounds marked are not new.
    assert_close(step.by_bot[QUESTIONER][:, -1], step.task[:, -1] + step.informativity[:, -1])
    assert_close(torch.stack(step.by_bot)[..., :-1], torch.full((2, 8, ROUNDS - 1), 1 / ROUNDS))
    human = first_rounds(trainer.train_dataset.dialogs[0], ROUNDS - 1)
    assert step.tokens[0, : len(human)].tolist() == human


def test_the_curriculum_counts_down_and_cycles(make):
    trainer, seen = make(shape={"rounds": 10}, most_human_rounds=9), []

    for trainer.state.epoch in range(8):
        seen.append(trainer.human_rounds)

    assert seen == [9, 8, 7, 6, 5, 4, 9, 8]


def test_the_loss_of_a_batch_is_the_same_again_and_moves_no_state(make):
    trainer = make(shape={"ranking_head": True}, most_human_rounds=1, costs={"question_words": 0})
    step = Step(trainer)
    before = [*trainer.baselines, *trainer.multipliers.values.tolist()]

    assert trainer.compute_loss(trainer.model, step.batch) == step.loss
    assert [*trainer.baselines, *trainer.multipliers.values.tolist()] == before


def test_a_short_dialog_is_played_on_from_where_it_ends(make):
    trainer = make(most_human_rounds=2, answerer=NO_CONCERNS)
    trainer.train_dataset.dialogs = [first_rounds(dialog, 1) for dialog in trainer.train_dataset.dialogs]

    step = Step(trainer)

    assert_close(step.by_bot[ANSWERER][:, 1:], step.task[:, 1:])


def test_fault_7_choosing_to_stop_is_reinforced_but_being_cut_off_is_not(make):
    # Hot, since random bots seldom choose to stop.
    step = Step(make(shape={"max_turn_tokens": 8}, temperature=10))

    layout = step.output.layout
    was_cut = (layout.spoken.gather(1, layout.ends) == 8)[:, 1:]
    pushed = (step.weights * step.output.log_probs).gather(1, layout.ends)[:, 1:] != 0
    assert was_cut.any() and not was_cut.all() and torch.equal(pushed, ~was_cut)


def test_fault_8_lookahead_scores_its_completions():
    bots, corpus = bots_and_corpus(max_turn_tokens=2)
    regions, seeds = corpus.regions([0]), [(row,) for row in range(400)]
    (game,) = play(bots, [first_rounds(corpus.dialogs[0], 1)], regions, 4, seeds[:1])
    assert min(game[-3:-1]) > ANSWERER, "the answer must have two words"

    def mean_drop(games):
        return rewards.task_rewards(rewards.feature_errors(bots.guess(pad(games, "cpu")), mean_region(regions)))[:, 1]

    def play_on(*arguments):
        return bots.guess(pad(play(bots, *arguments), "cpu"))

    first, last = lookahead_rewards(play_on, [game], regions, [(0, len(game) - 3), (0, len(game) - 2)], 400, [(9,)])

    drops = mean_drop(play(bots, [game[:-2]] * 400, regions.expand(400, -1, -1), 4, seeds))
    assert last.item() == approx(mean_drop([game]).item(), abs=1e-4)
    assert first.item() == approx(drops.mean().item(), abs=0.25 * drops.std().item()) and abs(first - last) > 1e-3


def test_lookahead_changes_only_the_words_of_played_answers(make):
    plain, ahead = (Step(make(lookahead=samples, most_human_rounds=1)) for samples in (0, 2))

    turns, spoken = plain.output.layout.turns, plain.output.layout.spoken
    # After a third word, nothing is left to chance.
    open_words = (turns > 2) & (turns % 2 == 0) & (plain.tokens > ANSWERER) & (spoken < 2)
    changed = (plain.weights - ahead.weights).abs() > 1e-2
    assert changed[open_words].float().mean() > 0.5 and not changed[~open_words].any()


@pytest.mark.parametrize("kind", [DialogSFTTrainer, DialogRLTrainer])
@pytest.mark.parametrize("name", ["cosine_penalty", "huber_penalty"])
def test_fault_9_the_penalties_are_in_the_loss(make, kind, name):
    trainer = make(kind, **{name: 2.0})

    without, step = Step(make(kind)), Step(trainer)

    total, _ = trainer.unlogged_metrics[name]
    assert total and (step.loss - without.loss).item() == approx(2 * total / (8 * ROUNDS), abs=2e-3)
    assert_close(step.output.states.square().mean(dim=-1), torch.ones(step.output.states.shape[:2]), atol=1e-3, rtol=0)


@pytest.mark.parametrize("off", [QUESTIONER, ANSWERER])
def test_fault_10_turning_off_one_bots_reward_leaves_the_others(make, off):
    trainer = make(**{BOTS[off]: {"policy_weight": 0}})

    Step(trainer)

    moves = [bool(trainer.model.lm_of(bot).head.weight.grad.any()) for bot in (off, 1 - off)]
    assert moves == [False, True]


def test_fault_11_the_data_is_shuffled_and_a_checkpoint_holds_the_baselines_and_the_curriculum(make, tmp_path):
    settings = {"most_human_rounds": 2, "fewest_human_rounds": 1, "per_device_train_batch_size": 12, "logging_steps": 1}
    settings |= {"num_train_epochs": 3, "save_strategy": "steps", "save_steps": 3}
    unbroken, resumed = make(**settings), make(**settings)

    unbroken.train()
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-3"))

    assert next(iter(unbroken.get_train_dataloader()))["places"].tolist() != list(range(12))
    stored = json.loads((tmp_path / "checkpoint-3" / "self_play.json").read_text())
    assert stored["curriculum"] == {"place": 1, "human_rounds": 1} and all(stored["baselines"].values())
    for trainer in (unbroken, resumed):
        assert [line["human_rounds"] for line in trainer.state.log_history[:-1]] == [2, 2, 1, 1, 2, 2]
    assert resumed.baselines == unbroken.baselines


def test_fault_12_dropout_reaches_the_feature_loss_but_not_the_reward(make):
    plain, noisy = (Step(make(feature_dropout=rate, feature_weight=1)) for rate in (0, 0.5))

    assert_close(noisy.weights, plain.weights)
    assert abs(noisy.loss - plain.loss) > 0.1


def test_each_bot_has_its_own_rate_decay_and_clipping(make):
    questioner = {"learning_rate": 0.4, "learning_rate_decay": 0.5, "min_learning_rate": 0.15, "max_grad_norm": 0.1}
    answerer = {"learning_rate": 0.2, "max_grad_norm": 0.01}
    trainer = make(
        DialogSFTTrainer,
        questioner=questioner,
        answerer=answerer,
        max_steps=3,
        optim="sgd",
        lr_scheduler_type="constant",
    )
    bots, moves = [getattr(trainer.model, name) for name in BOTS], []

    def weights():
        return [torch.nn.utils.parameters_to_vector(bot.parameters()).detach() for bot in bots]

    optimizer = trainer.create_optimizer()
    optimizer.register_step_pre_hook(lambda *_: moves.append(weights()))
    trainer.train()

    after = [*moves[1:], weights()]
    sizes = [[(new[bot] - old[bot]).norm().item() for old, new in zip(moves, after, strict=True)] for bot in (0, 1)]
    assert sizes[0] == approx([0.04, 0.02, 0.015], rel=1e-2) and sizes[1] == approx([0.002] * 3, rel=1e-2)


@pytest.mark.parametrize("feature_head", ["state", "words"])
@pytest.mark.parametrize("frozen", [False, True])
def test_the_feature_head_learns_in_self_play_unless_frozen(make, feature_head, frozen):
    settings = {"freeze_feature_head": frozen, "feature_weight": 1, "max_steps": 1, "answerer": {"learning_rate": 0}}
    trainer = make(shape={"feature_head": feature_head}, **settings)
    bots = trainer.model
    bots.config.word_penalties = [1, 1]
    head, answering = bots.questioner.head.weight.clone(), bots.answerer.lm.head.weight.clone()

    trainer.train()

    assert torch.allclose(bots.questioner.head.weight, head, atol=1e-6) == frozen
    assert torch.equal(bots.answerer.lm.head.weight, answering)


def test_a_cost_weighs_on_repeated_questions_alone_and_its_multiplier_rises(make):
    settings = {"shape": {"max_turn_tokens": 1}, "temperature": 0.3}
    trainer = make(costs={"repeated_questions": {"limit": 0, "initial_multiplier": 1}}, **settings)

    free, charged = Step(make(**settings)), Step(trainer)

    asked = charged.tokens.gather(1, charged.output.layout.ends[:, 1::2] - 1).tolist()
    repeats = torch.tensor([[word in own[:place] for place, word in enumerate(own)] for own in asked])
    # The batch is charged with the multiplier from before it, which is 1.
    charge = free.by_bot[QUESTIONER] - 2 * charged.by_bot[QUESTIONER]
    assert charge.mean().item() == approx(0, abs=1e-3)
    assert trainer.multipliers.values.item() > 1 and repeats.any() and torch.equal(charge > 0, repeats)
    assert_close(charged.by_bot[ANSWERER], free.by_bot[ANSWERER])


def test_the_questions_of_the_training_split_are_not_novel_and_an_untrained_bots_are(make, monkeypatch):
    def mean_cost(trainer):
        Step(trainer)
        return trainer.multipliers.recent_means()

    untrained = mean_cost(make(costs={"novel_questions": 0}))
    trainer = make(costs={"novel_questions": 0})
    games = [first_rounds(trainer.train_dataset.dialogs[place], ROUNDS) for place in PLACES]
    monkeypatch.setattr("hf_rlft.dialog.trainer.play", lambda *args: games)

    assert mean_cost(trainer) == [0] and untrained[0] > 0.9


def test_questions_are_counted_as_a_bot_spells_them_unless_it_cannot():
    texts = ["a dog", "Is it RED, too?", "no", "is it red too", "no", "is it red"]
    vocabulary = Vocabulary.of_texts(learn_tokenizer(texts * 20, lowercase=True), texts, 1)
    dialog = join_turns(vocabulary.encode([*texts, "no", "is it red x", "no"]))

    assert count_questions(vocabulary, [dialog]) == {"is it red too": 2, "is it red": 1}


def test_a_frozen_lm_leaves_the_rest_of_its_bot_to_learn(make):
    trainer = make(answerer={"freeze_lm": True})

    Step(trainer)

    answerer = trainer.model.answerer
    assert all(weight.grad is None for weight in answerer.lm.parameters()) and answerer.sight.region.weight.grad.any()


def test_distractors_never_repeat_the_answer_and_skip_a_missing_one():
    dialog = join_turns([[5], [6], [7], [6], [], [9], [8, 8]])

    options = Distractors([dialog], torch.eye(10)).draw([dialog], [(0,)], "cpu")

    shown = [[options.tokens[choice].tolist() for choice in own if choice >= 0] for own in options.choices]
    assert shown == [[[7, -1], [8, 8]], [[8, 8], [7, -1]]] and options.rounds.tolist() == [[0, 0], [0, 2]]
    assert options.losses(torch.zeros(1, 3, 4 + 10), torch.ones(3, 4)).exp().tolist() == approx([2, 2])


def test_the_ranking_head_learns_and_is_shown_the_image(make):
    trainer = make(DialogSFTTrainer, shape={"ranking_head": True}, max_steps=15, learning_rate=0.03)

    def measured():
        return measure_answers(
            trainer.train_dataset.rows, score_by_head(trainer.model.eval(), trainer.train_dataset, 10, 0), []
        )

    before = measured()
    trainer.train()

    after = measured()
    assert before["mrr"].value < 0.4 and after["mrr"].value > 0.6 and after["mrr"].value != after["mrr_shuffled"].value


@pytest.mark.parametrize(("step", "temperature"), [(0, 5.0), (2, 3.0), (4, 1.0), (5, 1.0)])
def test_games_are_played_and_scored_at_a_temperature_that_moves_evenly(make, step, temperature):
    cooling, steady = make(temperature=5, final_temperature=1), make(temperature=temperature)
    cooling.state.global_step, cooling.state.max_steps = step, 5

    assert_close(Step(cooling).output.log_probs, Step(steady).output.log_probs)


def test_every_second_late_step_plays_greedy_games(make):
    trainer = make(temperature=5, greedy_from_step=2)
    batch = collate_dialogs([trainer.train_dataset[place] for place in PLACES])
    greedy = play(trainer.model, trainer.play_games(batch, 0)[0], batch["regions"], 2 * ROUNDS)

    assert [step for step in range(6) if trainer.play_games(batch, step)[1] == greedy] == [3, 5]
