import math

import pytest

from hf_rlft.objectives.duals import Temperature


def test_the_first_step_raises_the_log_by_the_learning_rate_while_the_entropy_is_too_low():
    temperature = Temperature(0.1, target_entropy=-3, learning_rate=1e-4)

    temperature.update(-5)

    # 0.1 × (−5 + 3)
    assert temperature.log_value.grad.item() == pytest.approx(-0.2)
    assert math.log(temperature.value / 0.1) == pytest.approx(1e-4)


def test_it_decays_towards_zero_while_the_entropy_is_high_enough_and_ignores_nan():
    temperature = Temperature(0.1, target_entropy=-3, learning_rate=0.5)

    for entropy in [0, math.nan] * 20:
        temperature.update(entropy)

    assert 0 < temperature.value < 0.005


def test_a_restored_temperature_goes_on_as_the_original_does():
    original, restored = Temperature(0.1, -3, 0.1), Temperature(1, -3, 0.1)
    original.update(-9)

    restored.load_state_dict(original.state_dict())
    for own in (original, restored):
        own.update(-2)

    # Adam's momentum still carries it up, where a fresh one would fall.
    assert restored.value == original.value > 0.1 * math.exp(0.1)
