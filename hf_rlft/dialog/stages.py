"""The method, stage by stage: both bots imitate human dialogs, then play with each other."""

from pathlib import Path

import numpy as np
from datasets import Dataset
from PIL import Image

from hf_rlft import dialog
from hf_rlft.dialog import DialogBots, DialogRefitTrainer, DialogRLTrainer, DialogSFTTrainer
from hf_rlft.runs.run import Run
from hf_rlft.runs.system import Card, Metric, Stage, System


def sft(run: Run, config: dialog.DialogSFTConfig) -> None:
    """Learn to ask and to answer as people do, and to guess the image from what was said."""
    bots = DialogBots.from_dataset(run.data["train"], config, gallery=run.data["validation"])
    trainer = DialogSFTTrainer(bots, config, train_dataset=run.data["train"], eval_dataset=run.data["validation"])
    run.train(trainer)
    run.save_model(trainer)


def refit(run: Run, config: dialog.DialogRLConfig) -> None:
    """The control: self-play with both policies held still. What `rl` gains beyond this comes from what is said."""
    bots = DialogBots.from_pretrained(run.output_of("sft"))
    trainer = DialogRefitTrainer(bots, config, train_dataset=run.data["train"], eval_dataset=run.data["validation"])
    run.train(trainer)
    run.save_model(trainer)


def rl(run: Run, config: dialog.DialogRLConfig) -> None:
    """Take over from the humans after a few rounds, and learn to say what brings the guess nearer."""
    bots = DialogBots.from_pretrained(run.output_of("sft"))
    trainer = DialogRLTrainer(bots, config, train_dataset=run.data["train"], eval_dataset=run.data["validation"])
    run.train(trainer)
    run.save_model(trainer)


def card(folder: Path, held_out: Dataset, is_built_in: bool) -> Card:
    """The sample is a game about a made-up image, of the kind that the model reads."""
    game = dialog.DialogGame(folder)
    size, caption = game.settings.size, "a clear sky"
    image: str | Image.Image | np.ndarray
    if game.settings.encoder:
        imports, image = "from PIL import Image\n", Image.new("RGB", (224, 224), "skyblue")
        source = 'Image.new("RGB", (224, 224), "skyblue")  # Or your own path.'
    elif size == len(game.settings.categories) + 4:
        # A region is a category and the four numbers of a box, so a scene can be drawn, with its own caption.
        imports, image, caption = "", "drawn", ""
        source = '"drawn"  # A made-up scene. An image id works too, with `data=`.'
    else:
        imports, image = "import numpy as np\n", np.random.default_rng(0).random((8, size))
        source = f"np.random.default_rng(0).random((8, {size}))  # Stands for your regions' features."
    given = f', caption="{caption}"' if caption else ""
    call = f"image = {source}\nprint(game(image, seed=0{given}))"
    return Card(
        "Two bots that find an image by talking about it",
        "visual-question-answering",
        "A questioner that sees only a caption asks about an image, and an answerer that sees the image replies. After "
        "each round, the questioner guesses which image it is.",
        f'{imports}from hf_rlft import load\n\ngame = load("{{model}}")\n{call}',
        [
            "No reward asks for true answers, so the two bots can settle on a code that a person would misread.",
            "The bots know only the language and the kind of image that they were trained on.",
        ],
        lambda home: str(game(image, seed=0, caption=caption or None)),
        "The image is made up.",
    )


_RANK = "`percentile_rank`"
METRICS = {
    "percentile_rank": Metric(
        "higher",
        "How well the questioner finds the image after the last round of self-play: 1 − rank / pool size. The pool is "
        "the whole split, the distance is Euclidean, and a tie counts against the true image.",
        is_main=True,
    ),
    **{
        f"percentile_rank_over_{rival}": Metric("higher", f"{_RANK} minus that of {who}, paired by image.", rival=rival)
        for rival, who in {
            "prior": "`prior`, which reads only the caption",
            "refit": "`refit`, whose bots talk as after SFT",
            "script": "the best fixed script of questions",
        }.items()
    },
    "similar_percentile_rank": Metric(
        "higher", f"{_RANK} among the 50 images whose captions are most alike, which is the harder test."
    ),
    "other_answers_percentile_rank": Metric(
        None, f"A control: {_RANK} when each game gets another game's answers. It falls if the answers matter."
    ),
    "script_percentile_rank": Metric(
        None, f"A control: {_RANK} when the same best questions are asked about every image."
    ),
    "caption_percentile_rank": Metric("higher", f"{_RANK} from the caption alone, before any round."),
    "human_percentile_rank": Metric("higher", f"{_RANK} after the data's own dialog, in place of self-play."),
    "repeated_questions": Metric(
        "lower", "The share of a dialog's questions that repeat another, ignoring case and punctuation.", is_main=True
    ),
    "distinct_questions": Metric("higher", "The number of different questions in a dialog."),
    "novel_questions": Metric(
        None, "The share of questions that nobody asked in the training split. It rises if the language drifts."
    ),
    "question_overlap": Metric(
        "lower", "Each question's BLEU against the others of its dialog, which also catches a repeat in other words."
    ),
    "true_answers": Metric(
        "higher",
        "The number of distinct answers in a dialog that agree with the image on whether, or how many of, a category "
        'is there. It reads only plain English questions such as "any cars", and a yes, no or number among the '
        "answer's first three words. Counts from 4 up are alike.",
    ),
    "false_answers": Metric("lower", "As `true_answers`, for the answers that disagree with the image."),
    "mrr": Metric(
        "higher",
        "The mean reciprocal rank of the true answer among its options, given the data's own dialog so far. Options "
        "are ranked by summed log-probability, or by the ranking head if the model has one.",
    ),
    "recall_at_NUMBER": Metric("higher", "The share of rounds whose true answer is among the top NUMBER options."),
    "mean_rank": Metric("lower", "The mean rank of the true answer among its options."),
    "ndcg": Metric("higher", "How well the options are ordered by their relevance, where the data gives it."),
    "mrr_shuffled": Metric(None, "A control: `mrr` when the answerer is shown another dialog's image."),
    "object_mrr": Metric("higher", "`mrr` on the questions that name a category or people."),
    "object_mrr_shuffled": Metric(None, "A control: `object_mrr` when the answerer is shown another dialog's image."),
    "object_mrr_over_shuffled": Metric(
        "higher", "`object_mrr` minus `object_mrr_shuffled`, paired. Above 0, the answerer uses the image."
    ),
    "likelihood_METRIC": Metric(None, "`METRIC` with the options ranked by log-probability, not by the ranking head."),
}
ROWS = {
    "prior": "A baseline with no image and no dialog. It guesses the image from the caption by ridge regression, and "
    "ranks answers by how common they are. Its figures about questions are those of the data's dialogs.",
    "sft": "Both bots after they have learned to imitate the data's dialogs.",
    "refit": "A control: self-play with both policies held still, so that only the guess improves.",
    "rl": "Both bots after self-play with RL.",
}

SYSTEM = System(
    **vars(dialog.READER),
    **vars(dialog.PIPELINE),
    stages={
        "sft": Stage(dialog.DialogSFTConfig, sft, makes_model=True),
        "rl": Stage(dialog.DialogRLConfig, rl, needs=("sft",), makes_model=True),
        "refit": Stage(dialog.DialogRLConfig, refit, needs=("sft",), makes_model=True, control_of="rl"),
    },
    evaluation_config=dialog.EvaluationConfig,
    check=dialog.check_recipe,
    evaluate=dialog.evaluate_models,
    samples=dialog.report_samples,
    card=card,
    metrics=METRICS,
    rows=ROWS,
)
