"""Five failures that users have reported, at the size of a CPU: the usual set-up fails, and autofit's answer works."""

import capped
import pytest
import tiny
from tiny import MIB, ONE_CANDIDATE, PLAIN

import autofit
from autofit.errors import NoWinner
from autofit.hf.arguments import HAS_RENAMED_CHECKPOINTING

pytestmark = pytest.mark.slow
CHECKPOINTING = "activation_checkpointing" if HAS_RENAMED_CHECKPOINTING else "gradient_checkpointing"


def test_1_both_reentrant_modes_are_measured_and_the_winners_is_written_out(search, tmp_path):
    model = tiny.folder(tmp_path, "mixtral")
    settings = PLAIN | {"seq": 32, "batch": 2, "strategy": "qlora", "lora_r": 32, "optim": "adamw_bnb_8bit"}
    settings |= {"checkpoint_layers": "all", "micro_batch": 2, "double_quant": False}
    result = search(model, lora_dropout=0.05, **settings)
    assert "the experts and their routers get no adapters" in " ".join(str(result).split())
    assert {trial.knobs["checkpointing"] for trial in result.trials if trial.fits} == {"reentrant", "non-reentrant"}
    written = getattr(result.trainer(weights="random", output_dir=tmp_path).args, f"{CHECKPOINTING}_kwargs")
    assert written == {"use_reentrant": result.best.knobs["checkpointing"] == "reentrant"}


def test_1_is_predicted_to_fit_the_card_that_it_ran_on(tmp_path):
    ran = {"strategy": "qlora", "lora_r": 32, "lora_dropout": 0.05, "optim": "adamw_bnb_8bit", "micro_batch": 4}
    ran |= {"attention": "flash_attention_2", "checkpointing": "reentrant", "checkpoint_layers": "all"}
    ran |= {"loss": "standard", "lora_forward": "stock", "dtype": "bf16", "autocast": "bf16", "adapter_dtype": "fp32"}
    best = autofit.plan("mixtral-8x7b", seq=8192, batch=8, gpu="a100-80gb", out=tmp_path, **ran).best
    assert best.fits and not best.prediction.is_uncertain
    assert best.breakdown.weights_bytes == pytest.approx(46.7e9 * 4.5 / 8, rel=0.03)


def test_1_trains_in_less_than_its_unquantized_experts_take(search, elsewhere, tmp_path):
    shape = {"num_hidden_layers": 24, "num_local_experts": 8, "hidden_size": 128, "intermediate_size": 256}
    cap = 24 * 8 * 3 * 128 * 256 * 4
    pins = PLAIN | {"strategy": "qlora", "checkpointing": "non-reentrant", "checkpoint_layers": "all", "trials": 1}
    settings = pins | {"seq": 16, "batch": 2, "micro_batch": 1, "lora_dropout": 0.05, "lora_r": 4, "memory": cap}
    model = tiny.folder(tmp_path, "mixtral", **shape)
    result = search(model, **settings)
    assert not elsewhere(capped.train_winner, cap, result.folder, steps=3)["ran_out"]
    with pytest.raises(autofit.NothingFits):
        search(model, quantize_experts=False, **settings)


def test_2_checkpointing_that_does_not_take_effect_is_never_called_a_fit(tmp_path, layers_stay_in_eval_mode):
    """It shows as an error that is not about memory, and is reported as what it is."""
    pins = ONE_CANDIDATE | {"checkpointing": "reentrant", "checkpoint_layers": "all"}
    with pytest.raises(NoWinner, match="0 layers were recomputed, not 3") as failure:
        autofit.search(tiny.folder(tmp_path), seq=16, batch=1, out=tmp_path / "run", **pins)
    assert not isinstance(failure.value, autofit.NothingFits)
    assert [trial.outcome for trial in failure.value.result.trials] == ["unsupported"]


def test_3_an_encoder_decoder_that_ran_out_at_two_rows_trains_at_four(search, elsewhere, tmp_path):
    shape = {"d_model": 128, "encoder_ffn_dim": 512, "encoder_layers": 6, "attention_window": 64}
    naive = {"use_cpu": True, "per_device_train_batch_size": 2}
    run = elsewhere(capped.train_plain, 130 * MIB, tiny.config("led", **shape), naive, 1024, target_seq=64)
    assert run["ran_out"]
    pins = PLAIN | {"attention": "eager", "strategy": "full", "trials": 2}
    result = search(tiny.folder(tmp_path, "led", **shape), seq=1024, target_seq=64, batch=4, memory="130MiB", **pins)
    run = elsewhere(capped.train_winner, 130 * MIB, result.folder, steps=2)
    assert (run["ran_out"], run["rows"]) == (False, [4, 4])


def test_4_lisa_that_keeps_its_state_runs_out_and_autofits_stays_flat(search, elsewhere, tmp_path):
    cap, naive = 85 * MIB, {"use_cpu": True, "per_device_train_batch_size": 1}
    run = elsewhere(capped.train_with_lisa_that_keeps_state, cap, tiny.config(**tiny.WIDE), naive, 16, 200, interval=4)
    assert run["ran_out"] and len(run["peaks"]) >= 4

    model = tiny.folder(tmp_path, **tiny.WIDE)
    result = search(model, seq=16, batch=1, memory=cap, method="lisa", lisa_interval=4, trials=2, **PLAIN)
    run = elsewhere(capped.train_winner, cap, result.folder, steps=200)
    peak_of_each_draw = [max(run["peaks"][step : step + 4]) for step in range(0, 200, 4)]
    assert not run["ran_out"] and len(run["peaks"]) == 200
    # One draw's resident peak moves by 2% with the heap, and one layer's kept state would add 12%.
    assert sum(peak_of_each_draw[-10:]) <= 1.02 * sum(peak_of_each_draw[:10])
    assert max(peak_of_each_draw) <= 1.05 * min(peak_of_each_draw)
    assert set().union(*run["active"]) == set(range(8))


def test_5_when_nothing_fits_the_answer_says_why_and_what_would(search, tmp_path):
    from accelerate.utils import find_executable_batch_size

    @find_executable_batch_size(starting_batch_size=2)
    def always_runs_out(batch_size):
        raise RuntimeError("CUDA out of memory.")

    with pytest.raises(RuntimeError, match="reached zero"):
        always_runs_out()

    model = tiny.folder(tmp_path, **tiny.DEEP)
    settings = ONE_CANDIDATE | {"seq": 1024, "batch": 2, "memory": "75MiB"}
    with pytest.raises(autofit.NothingFits) as failure:
        search(model, **settings)
    diagnosis, message = failure.value.result.diagnosis, " ".join(str(failure.value).split())
    assert diagnosis.phase == "forward" and diagnosis.shortfall_bytes > 0
    assert max(diagnosis.breakdown.parts().items(), key=lambda part: part[1])[0] == "activations"
    assert all(
        word in message
        for word in ("needs more than", "rough prediction", "weights", "gradients", "optimizer state", "logits")
    )
    assert [(next(iter(remedy.settings)), remedy.evidence) for remedy in diagnosis.remedies] == [
        ("checkpointing", "measured"),
        ("seq", "measured"),
        ("memory", "estimated"),
    ]
    for remedy in diagnosis.remedies:
        assert search(model, **settings | remedy.settings, trials=1).best.confirmed
