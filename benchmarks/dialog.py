"""Self-play with the history cached, beside reading it again every round. Run it on an idle machine.

    python benchmarks/dialog.py                   # bots of dialog/small's size, with random weights
    python benchmarks/dialog.py --model DIR       # trained ones, on made-up scenes

Both ways play the same ten rounds in batches, with the same code, and must say the same words. Within a round, both use
a cache.
"""

import argparse
import time

import numpy as np
import torch
from accelerate import PartialState
from torch.nn.utils.rnn import pad_sequence

from hf_rlft.dialog import DialogBots, DialogBotsConfig
from hf_rlft.dialog.data.dataset import THINGS, draw_scene
from hf_rlft.dialog.data.tokens import FIRST_WORD, Dialog, join_turns
from hf_rlft.dialog.modeling.play import play

ROUNDS = 10


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", help="a run folder, a model folder or a Hub id, with categories and boxes")
    parser.add_argument("--games", type=int, default=256, help="also the batch")
    parser.add_argument("--repeats", type=int, default=1, help="the fastest counts")
    return parser.parse_args()


def random_bots() -> DialogBots:
    """Pythia-14M's shape. These never stop by themselves, so their turns are cut to give VisDial's mean length."""
    lm = {"model_type": "gpt_neox", "hidden_size": 128, "intermediate_size": 512, "vocab_size": 4432}
    lm |= {"num_hidden_layers": 6, "num_attention_heads": 4}
    regions = {"size": len(THINGS) + 4, "categories": THINGS}
    return DialogBots(DialogBotsConfig(lm=lm, regions=regions, state_size=128, max_turn_tokens=4)).eval()


def main() -> None:
    args, generator = parse_args(), np.random.default_rng(0)
    torch.manual_seed(0)
    bots = (DialogBots.from_pretrained(args.model) if args.model else random_bots()).to(PartialState().device)
    texts, scenes = zip(
        *(draw_scene(generator, bots.config.regions["categories"]) for _ in range(args.games)), strict=True
    )
    regions = pad_sequence([torch.tensor(scene).float() for scene in scenes], batch_first=True)
    captions = (
        bots.vocabulary.encode(texts) if args.model else generator.integers(FIRST_WORD, 4432, (args.games, 12)).tolist()
    )

    def timed(last_turns: range) -> tuple[float, float, list[Dialog]]:
        wall, cpu, games = time.perf_counter(), time.process_time(), [join_turns([words]) for words in captions]
        for last_turn in last_turns:
            games = play(bots, games, regions, last_turn)
        return time.perf_counter() - wall, time.process_time() - cpu, games

    ways = {"read again every round": range(2, 2 * ROUNDS + 1, 2), "cached": range(2 * ROUNDS, 2 * ROUNDS + 1)}
    runs = {name: min(timed(turns) for _ in range(args.repeats)) for name, turns in ways.items()}
    slow_wall, slow_cpu, slow_games = next(iter(runs.values()))
    tokens = np.mean(list(map(len, slow_games)))
    print(f"{args.games} games of {tokens:.0f} tokens on {bots.device}, {torch.get_num_threads()} threads\n")
    print("| history | games a second | speed-up | in CPU time | same games |\n|---|---|---|---|---|")
    for name, (wall, cpu, games) in runs.items():
        same = sum(game == slow for game, slow in zip(games, slow_games, strict=True))
        print(f"| {name} | {len(games) / wall:.1f} | {slow_wall / wall:.1f}× | {slow_cpu / cpu:.1f}× | {same} |")
        # Rounding can tip a rare near-tie the other way.
        if same < 0.9 * len(games):
            raise SystemExit(f"'{name}' played other games, so its time means nothing.")


if __name__ == "__main__":
    main()
