"""A sample of what scripts/soak_training.py draws. Its `--cover` chooses a new one."""

import pytest

from training.combinations import Combination, Leg, draw
from training.verdicts import refusal_of

SAMPLE = [2, 73, 81, 84, 86, 112, 210, 217, 276, 285, 320, 334, 392, 414, 453, 484, 509, 587]
SAMPLE += [607, 720, 752, 794, 899, 907, 921, 9118]
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


@pytest.mark.parametrize("seed", SAMPLE, ids=lambda seed: f"{seed}-{draw(seed).family}")
def test_a_combination_agrees_with_plain_transformers(tmp_path, seed):
    assert refusal_of(draw(seed), tmp_path) is None


def test_the_sample_has_every_value():
    def values_of(seeds):
        return {value for seed in seeds for value in draw(seed).values()}

    assert values_of(SAMPLE) == values_of(range(1000))


def test_only_a_refusal_that_the_manual_lists_is_accepted(tmp_path):
    def verdict(tensor):
        (folder := tmp_path / str(tensor)).mkdir()
        keys = {"train.global_batch": 4, "data.seq_len": 9, "data.packing": False}
        legs = [Leg(2, {"parallel.tensor": tensor})]
        return refusal_of(Combination(0, "gpt2", {}, keys | {"eval.every": None}, legs, []), folder)

    assert verdict(2) == "base_model_tp_plan"
    with pytest.raises(AssertionError, match="lacks this refusal"):
        verdict(3)
