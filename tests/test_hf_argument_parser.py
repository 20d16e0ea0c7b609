"""A TRL script reads its config from the command line, and must still do so with one of ours."""

from dataclasses import fields, is_dataclass
from importlib import import_module

import pytest
from transformers import TrainingArguments
from trl import TrlParser

import hf_rlft
from hf_rlft.catalog import SYSTEMS

PACKAGES = [hf_rlft, *(import_module(f"hf_rlft.{name}") for name in SYSTEMS)]
EXPORTED = {getattr(package, name) for package in PACKAGES for name in package.__all__ if name.endswith("Config")}
CONFIGS = [config for config in EXPORTED if is_dataclass(config) and issubclass(config, TrainingArguments)]


def parser_of(config, monkeypatch):
    for field in fields(config):
        # The parser narrows each field's type in place.
        monkeypatch.setattr(field, "type", field.type)
    return TrlParser(config)


@pytest.mark.parametrize("config", sorted(CONFIGS, key=str), ids=lambda config: config.__name__)
def test_every_trainers_config_has_flags(config, monkeypatch):
    assert "--learning_rate" in parser_of(config, monkeypatch).format_help()


def test_a_flag_reaches_a_key_of_ours_and_its_rule_holds(tmp_path, monkeypatch):
    parser, flags = parser_of(hf_rlft.GRPOConfig, monkeypatch), ["--output_dir", str(tmp_path), "--use_cpu"]

    (args,) = parser.parse_args_and_config([*flags, "--refill_rounds", "2"])

    assert args.refill_rounds == 2
    with pytest.raises(ValueError, match="at least 0"):
        parser.parse_args_and_config([*flags, "--refill_rounds", "-1"])
