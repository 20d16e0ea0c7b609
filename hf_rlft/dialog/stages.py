"""The method, stage by stage: both bots imitate human dialogs, then play with each other."""

import torch

from hf_rlft.dialog.configs import DialogRLConfig, DialogSFTConfig
from hf_rlft.dialog.data.corpus import Corpus
from hf_rlft.dialog.data.counting import with_counting_rounds
from hf_rlft.dialog.data.rows import targets_of
from hf_rlft.dialog.modeling.bots import DialogBots
from hf_rlft.dialog.modeling.building import new_bots
from hf_rlft.dialog.modeling.saving import load_bots, save_bots
from hf_rlft.dialog.trainer.rl import SelfPlayTrainer
from hf_rlft.dialog.trainer.supervised import DialogTrainer
from hf_rlft.runs.run import Run

_GALLERY_SIZE = 999


def sft(run: Run, config: DialogSFTConfig) -> None:
    """Learn to ask and to answer as people do, and to guess the image from what was said."""
    gallery = torch.tensor(targets_of(run.data["validation"])[:_GALLERY_SIZE])
    dialogs = with_counting_rounds(run.data["train"], config.counting_rounds, config.seed)
    bots = new_bots(config, dialogs, gallery)
    train, validation = Corpus(dialogs, bots.vocabulary), _validation(run, bots, config.validation_examples)
    if bots.reads_words:
        bots.questioner.head.fit(train.dialogs, train.targets, bots.config.word_penalties)
    run.train(DialogTrainer(bots, config, train, validation))
    run.save(lambda folder: save_bots(bots, folder, run.stage))


def rl(run: Run, config: DialogRLConfig) -> None:
    """Take over from the humans after a few rounds, and learn to say what brings the guess nearer."""
    bots = load_bots(run.output_of("sft"))
    bots.part_lms()
    train = Corpus(with_counting_rounds(run.data["train"], config.counting_rounds, config.seed), bots.vocabulary)
    run.train(SelfPlayTrainer(bots, config, train, _validation(run, bots, config.validation_examples)))
    run.save(lambda folder: save_bots(bots, folder, run.stage))


def _validation(run: Run, bots: DialogBots, examples: int) -> Corpus:
    return Corpus(run.data["validation"].take(min(examples, len(run.data["validation"]))), bots.vocabulary)
