import pytest
import tiny
import torch
import transformers
from capped import QUIET, rows
from peft import LoraConfig, get_peft_model

from autofit import AutofitError, LisaCallback
from autofit.spec.knobs.candidate import Candidate
from autofit.worker.trial.spill import SharedPagedState

pytestmark = pytest.mark.filterwarnings("ignore:Paged optimizers")


def new_model(model_type="llama", **changes):
    torch.manual_seed(0)
    auto = transformers.AutoModelForSeq2SeqLM if model_type == "t5" else transformers.AutoModelForCausalLM
    return auto.from_config(transformers.AutoConfig.for_model(**tiny.config(model_type, **changes)))


class Watch(transformers.TrainerCallback):
    def __init__(self):
        self.state_bytes, self.trained, self.buffers = [], [], []

    def on_optimizer_step(self, *_, model, optimizer, **__):
        tensors = [value for state in optimizer.state.values() for value in state.values() if torch.is_tensor(value)]
        self.state_bytes.append(sum(tensor.nbytes for tensor in tensors))
        self.trained.append({name for name, parameter in model.named_parameters() if parameter.grad is not None})
        # Held, so that a new buffer cannot pass for an old one by taking its place in memory.
        self.buffers += [
            state[key] for state in optimizer.state.values() for key in ("state1", "state2") if key in state
        ]


def train(model, callbacks, folder, steps, resume=None, target_seq=None, **fields):
    args = transformers.TrainingArguments(
        folder, max_steps=steps, use_cpu=True, per_device_train_batch_size=2, learning_rate=1e-2, **QUIET | fields
    )
    torch.manual_seed(1)
    data = rows(2 * steps, 12, target_seq)
    transformers.Trainer(model=model, args=args, train_dataset=data, callbacks=callbacks).train(resume)


def layers_in(names):
    return {name.split("layers.")[1].split(".")[0] for name in names if "layers." in name}


@pytest.mark.parametrize(
    "optim", ["adamw_torch_fused", "adamw_bnb_8bit", "paged_adamw_8bit", "paged_adamw_32bit", "adafactor"]
)
def test_optimizer_state_stays_flat_while_every_layer_trains(optim, tmp_path):
    model, watch = new_model(num_hidden_layers=6), Watch()
    train(model, [LisaCallback(layers=2, interval=1), watch], tmp_path, 16, optim=optim)
    assert len(set(watch.state_bytes)) == 1
    assert {len(layers_in(names)) for names in watch.trained} == {2}
    assert layers_in(set().union(*watch.trained)) == set("012345")
    assert all({"lm_head.weight", "model.embed_tokens.weight"} <= names for names in watch.trained)
    assert all(parameter.requires_grad for parameter in model.parameters())


@pytest.mark.parametrize("optim", ["paged_adamw_8bit", "paged_adamw_32bit"])
def test_paged_buffers_are_handed_on_and_learn_as_fresh_ones_would(optim, tmp_path):
    class Unrecycled(LisaCallback):
        def _recycle_paged_state(self, optimizer):
            pass

    model, reference, watch = new_model(), new_model(), Watch()
    train(model, [LisaCallback(1, interval=2), watch], tmp_path, 10, optim=optim)
    train(reference, [Unrecycled(1, interval=2)], tmp_path, 10, optim=optim)
    assert len({id(buffer) for buffer in watch.buffers}) == len(watch.buffers) / 10
    assert all(
        torch.equal(ours, theirs) for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True)
    )


@pytest.mark.parametrize("saved_at", [3, 4])
def test_a_resumed_run_ends_with_the_weights_of_an_unbroken_one(saved_at, tmp_path):
    whole, resumed = new_model(), new_model()
    train(whole, [LisaCallback(1, interval=2)], tmp_path, 8, save_strategy="steps", save_steps=saved_at)
    train(
        resumed, [LisaCallback(1, interval=2)], tmp_path / "again", 8, resume=str(tmp_path / f"checkpoint-{saved_at}")
    )
    for ours, theirs in zip(whole.parameters(), resumed.parameters(), strict=True):
        torch.testing.assert_close(ours, theirs)


def test_with_adapters_only_the_drawn_layers_adapters_train(tmp_path):
    model, watch = get_peft_model(new_model(), LoraConfig(target_modules="all-linear")), Watch()
    train(model, [LisaCallback(1, interval=1), watch], tmp_path, 8)
    assert all(len(layers_in(names)) == 1 and all("lora_" in name for name in names) for names in watch.trained)
    assert all(parameter.requires_grad == ("lora_" in name) for name, parameter in model.named_parameters())


@pytest.mark.parametrize(("model_type", "blocks"), [("gpt2", 3), ("t5", 4), ("mixtral", 3)])
def test_it_finds_the_layers_of_other_architectures(model_type, blocks, tmp_path):
    watch = Watch()
    train(
        new_model(model_type), [LisaCallback(1, 1), watch], tmp_path, 20, target_seq=6 if model_type == "t5" else None
    )
    assert len(set(map(frozenset, watch.trained))) == blocks


def test_drawing_every_layer_is_refused(tmp_path):
    with pytest.raises(AutofitError, match="only 3 trainable"):
        train(new_model(), [LisaCallback(3)], tmp_path, 1)


def test_a_trial_with_allow_spill_asks_for_one_layers_paged_state(tmp_path):
    model, watch = new_model(hidden_size=256, intermediate_size=512, head_dim=64), Watch()
    shared = SharedPagedState(model, Candidate(optim="paged_adamw_8bit"))
    train(model, [shared, watch], tmp_path, 1, optim="paged_adamw_8bit")
    paged = {id(buffer): buffer.nbytes for buffer in watch.buffers if buffer.numel() >= 100_000}
    assert sum(paged.values()) == shared.paged_bytes == 2 * 2 * 256 * 512  # Two moments, for two shapes.
