from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tables import H100, context_for

from autofit.errors import BadInput
from autofit.records.ranking import choose
from autofit.records.trial import Trial
from autofit.searching.space import Space
from autofit.spec.knobs.candidate import Candidate
from autofit.spec.knobs.checkpointing import checkpointed_layers
from autofit.spec.knobs.request import read_request
from autofit.spec.workload import Workload

T4 = replace(H100, name="Tesla T4", supports_bf16=False)


def space(device=H100, **given):
    request = read_request({"model": "tinyllama-1.1b", "seq": 512} | given)
    return Space(request, context_for(request, device))


@settings(max_examples=25)
@given(st.integers(1, 96), st.sampled_from(["full", "lisa", "lora", "qlora"]), st.sampled_from([H100, T4]))
def test_every_candidate_has_the_exact_batch_and_a_precision_that_can_train(batch, strategy, device):
    pins = {"checkpoint_layers": "0,all", "attention": "sdpa", "lisa_layers": 2 if strategy == "lisa" else None}
    pins |= {"compile": False, "offload": False, "allocator": "default", "optim": "adamw_torch"}
    candidates = list(space(device, batch=batch, strategy=strategy, **pins).candidates())
    assert len(set(candidates)) == len(candidates)
    assert {c.micro_batch for c in candidates} == {size for size in range(1, 97) if batch % size == 0}
    for candidate in candidates:
        assert candidate.micro_batch * candidate.accumulation == batch
        assert candidate.autocast != "fp16" or (candidate.adapter_dtype or candidate.dtype) == "fp32"
        assert device.supports_bf16 or "bf16" not in candidate
        assert Candidate.from_knobs(candidate.knobs()) == candidate


def test_rules_say_why():
    assert "Tesla T4 has no bf16; use fp16" in space(T4, strategy="lora").left_out
    with pytest.raises(BadInput, match="Tesla T4 has no bf16"):
        space(T4, dtype="bf16")


def test_what_cannot_hold_its_own_state_is_dropped_unless_it_may_spill():
    # 7.25B parameters: 27 GiB of bf16 weights and gradients, and 54 GiB of 32-bit state.
    settings = {"model": "mistral-7b", "strategy": "full", "memory": "40GiB", "optim": "paged_adamw_32bit"}
    tight = space(**settings)
    assert tight.recipes == [] and any("optimizer state alone" in line for line in tight.left_out)
    assert Space(read_request(settings | {"seq": 512}), replace(tight.context, allow_spill=True)).recipes


@given(st.integers(1, 80).flatmap(lambda layers: st.tuples(st.just(layers), st.integers(1, layers))), st.booleans())
def test_bare_arguments_never_checkpoint_fewer_layers_than_were_measured(sizes, uniform):
    layers, count = sizes
    candidate = Candidate(checkpointing="reentrant", checkpoint_layers=count)
    workload = Workload(model="tiny", seq=8, task="causal-lm" if uniform else "seq2seq")
    options = candidate.arguments(workload, layers, renamed=True)["activation_checkpointing_kwargs"]
    by_trainer = [index for index in range(layers) if index % options.get("every_n_layers", 1) == 0]
    measured = checkpointed_layers(count, layers, uniform)
    assert len(measured) == count and options["use_reentrant"] is True
    assert by_trainer == measured or len(by_trainer) > count


def fit(speed, memory=100, **knobs):
    return Trial(knobs=Candidate(**knobs).knobs(), outcome="fits", tokens_per_second=speed, peak_bytes=memory)


LORA = {"method": "lora", "adapter_dtype": "fp32"}


@pytest.mark.parametrize(
    ("winner", "loser", "prefer"),
    [
        (fit(104, **LORA), fit(100), "speed"),
        (fit(98), fit(100, **LORA), "speed"),
        (fit(98, autocast="bf16"), fit(100, dtype="bf16"), "speed"),
        (fit(98), fit(100, memory=50, optim="adamw_bnb_8bit"), "speed"),
        (fit(98, method="lisa", lisa_layers=4), fit(100, memory=50, method="lisa", lisa_layers=2), "speed"),
        (fit(98, micro_batch=2), fit(100, memory=50, accumulation=2), "speed"),
        (fit(98), fit(100, memory=50, loss="chunked"), "speed"),
        (fit(10, optim="adamw_bnb_8bit"), fit(100, **LORA), "quality"),
    ],
)
def test_a_tie_goes_to_the_least_change_to_learning_then_to_less_work_then_to_stock(winner, loser, prefer):
    assert choose([loser, winner], prefer) is choose([winner, loser], prefer) is winner
