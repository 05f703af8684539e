"""`apply` and tuning keep the user's steps as they are, or refuse."""

import config_files
import pytest
import tiny
import transformers

import autofit
from autofit.api.splits import with_safe_splits
from autofit.errors import BadInput
from autofit.spec.knobs import Candidate
from autofit.spec.knobs.request import Request, read_request
from autofit.spec.lengths import DataFacts, Lengths
from autofit.spec.workload import Workload
from autofit.trainers.builder import KeptSplit
from autofit.trainers.supervised import SupervisedBuilder
from autofit.tuning.own_batch import refuse_other_passes

TWO_BY_TWO = {"method": "full", "micro_batch": 2, "accumulation": 2, "checkpointing": "none"}


def arguments(folder, micro_batch, accumulation, **fields):
    split = {"per_device_train_batch_size": micro_batch, "gradient_accumulation_steps": accumulation}
    return transformers.TrainingArguments(folder, use_cpu=True, **split, **fields)


@pytest.fixture
def measured_at_four(tmp_path):
    run = autofit.load(config_files.SAVED)._run
    workload = run.workload.model_copy(update={"effective_batch": 4})
    changes = {"workload": workload, "best": run.best.model_copy(update={"knobs": TWO_BY_TWO}), "choices": {}}
    return autofit.Result(run.model_copy(update=changes), tmp_path)


@pytest.mark.parametrize("split", [(4, 1), (1, 4), (8, 1)])
def test_the_measured_batch_and_trainers_default_take_the_measured_split(split, measured_at_four, tmp_path):
    args = measured_at_four.apply(arguments(tmp_path, *split))
    assert (args.per_device_train_batch_size, args.gradient_accumulation_steps) == (2, 2)


@pytest.mark.parametrize("split", [(4, 2), (1, 8), (8, 4), (2, 1)])
def test_any_other_batch_is_refused(split, measured_at_four, tmp_path):
    args = arguments(tmp_path, *split)
    for own in (args, transformers.Trainer(tiny.model(), args)):
        with pytest.raises(BadInput, match=f"search again with batch={split[0] * split[1]}"):
            measured_at_four.apply(own)
    assert (args.per_device_train_batch_size, args.gradient_accumulation_steps) == split


def test_a_loss_that_was_not_checked_keeps_its_split(tmp_path):
    class Own(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            return model(**inputs).logits.std()

    workload = Workload(model="tiny", seq=16, effective_batch=4)
    builder = SupervisedBuilder(workload=workload, candidate=Candidate(**TWO_BY_TWO), device="cpu", layers=3)
    refuse_other_passes(builder, Own(tiny.model(), arguments(tmp_path, 2, 2)), KeptSplit(2, 2), splits_exactly=True)
    with pytest.raises(BadInput, match=r"Own\.compute_loss would be called on other batches"):
        refuse_other_passes(builder, Own(tiny.model(), arguments(tmp_path, 4, 1)), KeptSplit(4, 1), splits_exactly=True)

    stock = transformers.Trainer(tiny.model(), arguments(tmp_path, 1, 4))
    refuse_other_passes(builder, stock, KeptSplit(1, 4), splits_exactly=True)
    with pytest.raises(BadInput, match="does not show that another split has the same gradient"):
        refuse_other_passes(builder, stock, KeptSplit(1, 4), splits_exactly=False)


def test_rope_that_switches_for_a_whole_micro_batch_is_split_only_as_the_user_says():
    def micro_batches(longest, own=None, **named):
        lengths = Lengths.model_construct(longest=longest)
        data = DataFacts.model_construct(inputs=lengths, tokens_per_row=40)
        rope = {"rope_type": "longrope", "original_max_position_embeddings": 128}
        workload = Workload(model="tiny", seq=512, config={"rope_parameters": rope}).model_copy(update={"data": data})
        request = read_request({"model": "tiny", "seq": 512, "batch": 4, **named})
        request, _ = with_safe_splits(Request(**vars(request) | {"own": own}), workload)
        return request.choices["micro_batch"]

    assert micro_batches(128) == (1, 2, 4)
    assert micro_batches(129, own=Candidate(**TWO_BY_TWO)) == (2,)
    assert micro_batches(129, micro_batch="1,2") == (1, 2)
    with pytest.raises(BadInput, match="micro_batch=1: a row of over 128 tokens"):
        micro_batches(129)
