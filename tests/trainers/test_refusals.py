"""What would be ignored or misread is refused before any step."""

import pytest
import transformers
import trl

from hf_rlft import GRPOTrainer, PPOTrainer
from hf_rlft.errors import InputError
from tests import tiny
from tests.trainers.setups import DEFAULTS, make_trainer, odd_share

BATCHING = {"use_transformers_continuous_batching": True}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"vllm_structured_outputs_regex": "a+"}, "vllm_structured_outputs_regex.*`grammar`"),
        ({"generation_kwargs": {"stop": ["w1"]}}, "`stop`.*stop_strings"),
        ({"generation_kwargs": {"temprature": 0.5}}, "`temprature`.*temperature"),
        ({"generation_kwargs": {"max_length": 5}}, "`max_length`.*max_completion_length"),
        ({"generation_kwargs": {"length_penalty": 2.0}}, "`length_penalty`.*num_beams"),
        ({"generation_kwargs": {"decoder_start_token_id": 5}}, "`decoder_start_token_id`"),
        ({"generation_kwargs": {"do_sample": False}, "top_p": 0.5}, "`top_p`.*do_sample"),
        ({"chat_template_kwargs": {"enable_thinking": False}}, "chat_template_kwargs.*plain text"),
        ({**BATCHING, "repetition_penalty": 1.2}, "`repetition_penalty`.*continuous batching"),
        ({**BATCHING, "generation_kwargs": {"max_time": 5.0}}, "`max_time`.*continuous batching"),
    ],
)
def test_a_sampling_setting_that_would_do_nothing_is_refused(settings, message, tmp_path):
    with pytest.raises(InputError, match=message):
        make_trainer(tmp_path, settings)


def test_ppo_and_trls_own_config_are_checked_too(tmp_path):
    settings = {"vllm_structured_outputs_regex": "a+"}
    data = make_trainer(tmp_path).train_dataset

    with pytest.raises(InputError, match="vllm_structured_outputs_regex"):
        make_trainer(tmp_path, {**settings, "kl_coef": 0.0}, PPOTrainer)
    with pytest.raises(InputError, match="vllm_structured_outputs_regex"):
        config = trl.GRPOConfig(tmp_path, **DEFAULTS, **settings)
        GRPOTrainer(tiny.model(), odd_share, config, data, processing_class=tiny.tokenizer())


@pytest.mark.filterwarnings("ignore:You are using 'rollout_func'")
def test_a_rollout_func_may_read_settings_of_its_own(tmp_path):
    make_trainer(tmp_path, {"generation_kwargs": {"stop": ["w1"]}}, rollout_func=lambda prompts, trainer: {})


@pytest.mark.parametrize("by_name", [False, True])
def test_a_classifier_with_two_labels_is_no_reward_model(by_name, tmp_path):
    kind = transformers.BertForSequenceClassification
    one, two = (tiny.save_encoder(tmp_path / str(count), kind, num_labels=count) for count in (1, 2))

    make_trainer(tmp_path, reward_funcs=one if by_name else kind.from_pretrained(one))
    with pytest.raises(InputError, match=r"2 labels.*LABEL_1.*function"):
        make_trainer(tmp_path, reward_funcs=[odd_share, two if by_name else kind.from_pretrained(two)])


def test_a_checkpoint_with_no_scoring_head_is_no_reward_model(tmp_path):
    with pytest.raises(InputError, match=r"BertModel.*random"):
        make_trainer(tmp_path, reward_funcs=tiny.save_encoder(tmp_path / "encoder"))
