"""Games that show what a rank owes to talking: with another dialog's answers, and with one script for every image."""

from collections import Counter
from collections.abc import Sequence

from hf_rlft.dialog.data.dataset import objects_of
from hf_rlft.dialog.data.tokens import QUESTIONER, Corpus, Dialog, first_rounds, join_turns, split_turns
from hf_rlft.dialog.evaluation.games import guesses_by_round, percentile_ranks, self_play
from hf_rlft.dialog.extensions.counting import counting_question
from hf_rlft.dialog.modeling.bots import DialogBots
from hf_rlft.dialog.modeling.play import play
from hf_rlft.runs.processes import map_batches, track

Question = tuple[int, ...]


def with_other_answers(games: Sequence[Dialog]) -> list[Dialog]:
    """Give each game the answers of the one before it, round for round."""
    turns = list(map(split_turns, games))
    return [
        join_turns([turns[row - (number > 0 and number % 2 == 0)][number] for number in range(len(own))])
        for row, own in enumerate(turns)
    ]


def best_script(bots: DialogBots, corpus: Corpus, candidates: int, batch_size: int) -> list[Question]:
    """Choose, one at a time, the questions that rank these images best.

    The candidates are so many that the bots ask most, and as many that count the commonest categories.
    While choosing, each question is answered as if it came first.
    """
    games, dialogs = self_play(bots, corpus, batch_size), [first_rounds(dialog, 0) for dialog in corpus.dialogs]
    asked = Counter(tuple(words) for game in games for words in split_turns(game)[1::2])
    things = Counter(name for names in objects_of(corpus.rows) for name in set(names)).most_common(candidates)
    counting = [tuple(bots.vocabulary.encode([counting_question(name)])[0]) for name, _ in things]
    questions = dict.fromkeys([*(question for question, _ in asked.most_common(candidates)), *counting])
    rounds = {
        question: [
            game[len(caption) :]
            for game, caption in zip(play_script(bots, corpus, [question], batch_size), dialogs, strict=True)
        ]
        for question in track(list(questions), "Trying questions")
    }

    def extended(question: Question) -> list[Dialog]:
        return [dialog + added for dialog, added in zip(dialogs, rounds[question], strict=True)]

    def merit(question: Question) -> float:
        return percentile_ranks(guesses_by_round(bots, extended(question), batch_size)[:, -1], corpus.targets).mean()

    script: list[Question] = []
    for _ in track(range(bots.config.rounds), "Choosing a script"):
        script.append(max(rounds, key=merit))
        dialogs = extended(script[-1])
    return script


def play_script(bots: DialogBots, corpus: Corpus, script: Sequence[Question], batch_size: int) -> list[Dialog]:
    """Put the same questions to the answerer about every image."""

    def games(places: Sequence[int], first: int) -> list[Dialog]:
        dialogs, regions = [first_rounds(corpus.dialogs[place], 0) for place in places], corpus.regions(places)
        for number, question in enumerate(script, start=1):
            dialogs = play(bots, [[*dialog, *question, QUESTIONER] for dialog in dialogs], regions, 2 * number)
        return dialogs

    return map_batches(games, range(len(corpus)), batch_size, bots)
