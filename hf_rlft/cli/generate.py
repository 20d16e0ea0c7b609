"""The `generate` command. It stands apart from the others so that it imports nothing of training."""

import argparse

from hf_rlft import api
from hf_rlft.data.receipts import our_files
from hf_rlft.data.storage import require_apart
from hf_rlft.runs.configs import build_config
from hf_rlft.runs.folder import find_model
from hf_rlft.runs.recipe import section_values, texts_in


def generate(args: argparse.Namespace) -> str:
    saved, settings = find_model(args.model, args.revision), section_values(args.settings, "generate")
    if args.output is not None:
        of_the_run = [saved.run.recipe, saved.run.results, saved.run.metrics.path] if saved.run else []
        of_the_model = (saved.folder / name for name in our_files(saved.folder))
        require_apart(args.output, [args.input, *(text for _, text in texts_in(settings)), *of_the_model, *of_the_run])
    pipeline = api.get_pipeline(saved.system)
    config = build_config(pipeline.generate_config, settings, "generate", {})
    return pipeline.generate(saved.folder, args.input, args.output, args.seed, config)
