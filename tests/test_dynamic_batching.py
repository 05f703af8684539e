"""A run with dynamic batching is the fixed split's run, in other groups."""

import copy

import peft
import pytest
import tiny
import torch
import transformers
from capped import QUIET

import autofit
from autofit.errors import BadInput
from autofit.models.layers import find_layers
from autofit.spec.dynamic_batching import DynamicBatching
from autofit.spec.knobs import Candidate
from autofit.spec.workload import ScriptFacts, Workload
from autofit.step.distinct.tokens import DistinctTokens
from autofit.step.mixin import install_label_weighting
from autofit.trainers.supervised import SupervisedBuilder
from autofit.trainers.user_run import equip_users_trainer

LENGTHS = [5 + (number * number * 7) % 53 for number in range(44)]
BUDGETS = DynamicBatching(
    budgets=[(0, 40), (1, 70), (2, 110)], safest_depth=3, longest=50, floor_tokens=20, layer_cost=0.1
)
ROWS = [row | {"labels": [-100] * 3 + row["labels"][3:]} for row in tiny.token_rows(LENGTHS)]
CLASSES = [row | {"labels": number % 2} for number, row in enumerate(ROWS)]


def trainer_of(model, rows=ROWS, collator=None, kind=transformers.Trainer, more=None, **fields):
    """SGD, because Adam would blow rounding up wherever a gradient is near zero."""
    fields = QUIET | {"optim": "sgd", "learning_rate": 0.05, "max_steps": 20, "logging_strategy": "steps"} | fields
    fields = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4, "logging_steps": 1} | fields
    args = transformers.TrainingArguments(fields.pop("output_dir", "out"), use_cpu=True, **fields)
    collator = collator or transformers.DataCollatorForSeq2Seq(tiny.tokenizer())
    return kind(copy.deepcopy(model), args, collator, rows, **more or {})


def with_dynamic_batching(trainer, batching, task="causal-lm", budgets=BUDGETS):
    """Returns the shape and the depth of each pass, as the model will see them."""
    candidate = Candidate(batching=batching, micro_tokens=110, micro_batch=trainer.args.train_batch_size)
    workload = Workload(model="tiny", seq=60, task=task)
    SupervisedBuilder(workload=workload, candidate=candidate, device="cpu", layers=3, dynamic_batching=budgets).equip(
        trainer
    )
    return passes_of(trainer.model)


def passes_of(model):
    passes, layers = [], find_layers(model)

    def see(_, __, inputs):
        passes.append((*inputs["input_ids"].shape, sum(layer.gradient_checkpointing for layer in layers)))

    model.register_forward_pre_hook(see, with_kwargs=True)
    return passes


def assert_same_run(plain, dynamic):
    for one, other in zip(plain.model.parameters(), dynamic.model.parameters(), strict=True):
        torch.testing.assert_close(one, other, atol=2e-5, rtol=1e-4)
    for one, other in zip(plain.state.log_history[:-1], dynamic.state.log_history[:-1], strict=True):
        clock = dict.fromkeys(("train_runtime", "train_tokens_per_second"), 0)
        assert one | clock == pytest.approx(other | clock, rel=1e-3)


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("batching", ["sorted", "flat"])
def test_after_20_steps_the_weights_and_the_logs_are_the_fixed_splits(batching):
    model = tiny.model("mistral", sliding_window=16)
    plain, dynamic = (trainer_of(model, include_num_input_tokens_seen="all") for _ in range(2))
    passes = with_dynamic_batching(dynamic, batching)
    plain.train(), dynamic.train()
    assert_same_run(plain, dynamic)
    assert not torch.allclose(model.lm_head.weight, dynamic.model.lm_head.weight, atol=1e-3)
    assert {depth for *_, depth in passes} == {0, 1, 2, 3}
    assert all(rows * width <= dict(BUDGETS.budgets)[depth] for rows, width, depth in passes if depth < 3)
    assert all(rows == 1 and width > 50 for rows, width, depth in passes if depth == 3)
    assert max(rows for rows, *_ in passes) > 2


def test_a_dynamic_run_resumes_a_fixed_splits_checkpoint():
    plain = trainer_of(tiny.model(), max_steps=8, save_strategy="steps", save_steps=3)
    dynamic = trainer_of(tiny.model(), max_steps=8, output_dir="again")
    with_dynamic_batching(dynamic, "flat")
    plain.train(), dynamic.train("out/checkpoint-3")
    assert_same_run(plain, dynamic)


class MeanOverRows(transformers.Trainer):
    """Its loss reads a column with a value for each token, and one with a value for each row."""

    def compute_loss(self, model, inputs, **_):
        self.model_accepts_loss_kwargs = False
        logits = model(input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"]).logits
        losses = torch.nn.functional.cross_entropy(logits[:, :-1].mT, inputs["labels"][:, 1:], reduction="none")
        return ((losses * inputs["weights"][:, 1:]).mean(1) * losses.shape[1] * inputs["scale"] / 30).mean()


@pytest.mark.parametrize("side", ["right", "left"])
def test_a_subclasss_loss_and_a_collators_own_columns_survive(side):
    tokenizer = tiny.tokenizer()
    tokenizer.padding_side = side

    def collate(rows):
        batch = transformers.DataCollatorForSeq2Seq(tokenizer)(rows)
        return {**batch, "weights": batch["input_ids"] % 3 / 2, "scale": 1 + batch["attention_mask"].sum(1) % 2}

    plain, dynamic = (trainer_of(tiny.model(), ROWS, collate, MeanOverRows, max_steps=4) for _ in range(2))
    passes = with_dynamic_batching(dynamic, "sorted")
    plain.train(), dynamic.train()
    assert_same_run(plain, dynamic)
    assert len({rows for rows, *_ in passes}) > 2


def test_a_target_is_cut_to_its_own_length():
    rows = [row | {"labels": row["input_ids"][: 2 + number % 9]} for number, row in enumerate(ROWS)]
    plain, dynamic = (trainer_of(tiny.model("t5", "AutoModelForSeq2SeqLM"), rows, max_steps=4) for _ in range(2))
    install_label_weighting(plain, False), install_label_weighting(dynamic, False)
    passes = with_dynamic_batching(dynamic, "sorted", "seq2seq", BUDGETS.model_copy(update={"longest_target": 10}))
    plain.train(), dynamic.train()
    assert_same_run(plain, dynamic)
    assert {rows for rows, *_ in passes} != {2}


@pytest.mark.parametrize("task", ["causal-lm", "classification"])
def test_an_evaluation_is_regrouped_and_gives_the_same_answers(task):
    is_causal = task == "causal-lm"
    model = tiny.model() if is_causal else tiny.model("bert", "AutoModelForSequenceClassification")
    rows, collator = (ROWS, None) if is_causal else (CLASSES, transformers.DataCollatorWithPadding(tiny.tokenizer()))
    plain, dynamic = (trainer_of(model, rows, collator, per_device_eval_batch_size=22) for _ in range(2))
    passes = with_dynamic_batching(dynamic, "sorted", task, BUDGETS.model_copy(update={"longest": 60}))
    assert dynamic.evaluate(rows)["eval_loss"] == pytest.approx(plain.evaluate(rows)["eval_loss"], rel=1e-5)
    assert len(passes) > 2
    assert dynamic.predict(rows).predictions == pytest.approx(plain.predict(rows).predictions, abs=1e-5)


def test_batches_that_are_laid_end_to_end_already_keep_their_split():
    collator = transformers.DataCollatorWithFlattening()
    plain, dynamic = (trainer_of(tiny.model(), ROWS, collator, max_steps=2) for _ in range(2))
    passes = with_dynamic_batching(dynamic, "flat")
    with pytest.warns(UserWarning, match="keeps fixed micro-batches"):
        plain.train(), dynamic.train()
    assert_same_run(plain, dynamic)
    assert len(passes) == 8


LONG_ROWS = tiny.token_rows([12 + (number**3 * 7) % 90 for number in range(60)] + [400, 380])


@pytest.mark.slow
def test_a_search_regroups_real_rows_and_every_way_to_use_its_winner_says_so(tmp_path, capsys, monkeypatch):
    from autofit.cli import main

    def search(model, **settings):
        return autofit.search(model, device="cpu", **settings)

    # On Intel's CPUs, MKL keeps a buffer for each size of product. Together they would take a third of this cap.
    monkeypatch.setenv("MKL_DISABLE_FAST_MM", "1")
    pins = tiny.PLAIN | {"method": "full", "checkpoint_layers": "0,1,2,3,all", "trials": 2, "out": tmp_path / "run"}
    settings = {"data": LONG_ROWS, "seq": 400, "batch": 16, "memory": "70MiB", **pins}
    result = search(tiny.folder(tmp_path, **tiny.DEEP), **settings)
    best = autofit.load(result.folder).best
    assert best.knobs["batching"] == "flat" and best.confirmed and best.gradient.is_exact
    assert best.gradient.changes["batching"] == "flat" and best.peak_bytes <= result.budget_bytes
    assert best.plan.after.micro_batches < best.plan.before.micro_batches and best.plan.after.padding == 0
    # Small groups checkpoint less than the fixed split. A step may still recompute more, to save passes.
    least_depth, _ = best.plan.budgets[0]
    assert least_depth < best.fixed_split.checkpointed(6) and "Dynamic batching is" in str(result)
    was, now = (
        sorted(n for each in work.example for n in each.lengths) for work in (best.plan.before, best.plan.after)
    )
    assert was == now and len(now) == 16 and set(now) <= {len(row["input_ids"]) for row in LONG_ROWS}

    trainer = result.trainer(weights="random", train_dataset=LONG_ROWS, output_dir="out", max_steps=2, **QUIET)
    passes = passes_of(trainer.model)
    trainer.train()
    assert len(passes) < 2 * best.knobs["accumulation"]
    args = result.training_arguments(output_dir="out")
    assert "result.apply(trainer) gives a Trainer everything" in " ".join(capsys.readouterr().err.split())
    with pytest.warns(UserWarning, match="not checked with MeanOverRows.compute_loss"):
        own = result.apply(MeanOverRows(result.model(weights="random"), args))
    assert getattr(own, "splitter", None) is None
    stock = result.apply(transformers.Trainer(result.model(weights="random"), args))
    assert stock.splitter.batcher.batching == best.plan
    assert not main(["export", str(result.folder), "to=json"]) and "no dynamic batching" in " ".join(
        capsys.readouterr().err.split()
    )

    again = search(tiny.folder(tmp_path, **tiny.DEEP), **settings)
    assert again.trials == result.trials and again.best.plan == best.plan


@pytest.mark.slow
@pytest.mark.usefixtures("tuning")
def test_tuning_rules_out_flat_batches_for_a_model_that_carries_state_across_rows():
    model = tiny.model("lfm2", layer_types=["conv", "full_attention", "conv"])
    plain, tuned = (trainer_of(model, max_steps=3) for _ in range(2))
    result = autofit.tune_trainer(tuned, batching=["sorted", "flat"], micro_tokens=100, trials=1)
    assert "some of its layers have no attention" in " ".join(str(result).split())
    assert (result.best.knobs["batching"], result.best.knobs["micro_tokens"]) == ("sorted", 100)
    passes = passes_of(tuned.model)
    plain.train(), tuned.train()
    assert_same_run(plain, tuned)
    assert max(rows * width for rows, width, _ in passes) <= 100 and len({rows for rows, *_ in passes}) > 1


@pytest.mark.slow
@pytest.mark.usefixtures("tuning")
def test_sft_trainer_takes_dynamic_batching_on_a_stream():
    import datasets
    import trl

    def build():
        torch.manual_seed(0)
        model = peft.get_peft_model(tiny.model(), peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
        fields = {
            "per_device_train_batch_size": 8,
            "max_steps": 3,
            "optim": "sgd",
            "learning_rate": 0.05,
            "bf16": False,
        }
        rows = datasets.Dataset.from_list(ROWS).to_iterable_dataset()
        args = trl.SFTConfig("out", use_cpu=True, max_length=64, **fields, **QUIET)
        return trl.SFTTrainer(model, args, train_dataset=rows, processing_class=tiny.tokenizer())

    plain = build()
    plain.train()
    tuned = build()
    assert autofit.tune_trainer(tuned, batching="flat", trials=1).best.gradient.is_exact
    passes = passes_of(tuned.model)
    tuned.train()
    assert_same_run(plain, tuned)
    assert tuned.splitter.distinct.computed.total < tuned.splitter.distinct.seen.total and len(passes) < 3 * 8


@pytest.mark.slow
def test_dynamic_batching_that_cannot_run_is_refused_with_its_cause(search, tmp_path):
    for settings, cause in (({}, "needs data="), ({"data": ROWS, "attention": "eager"}, "needs sdpa or flash")):
        with pytest.raises(BadInput, match=cause):
            search(tiny.folder(tmp_path), seq=64, batch=8, batching="flat", **settings)
    rope = {"rope_type": "longrope", "original_max_position_embeddings": 32, "factor": 2.0}
    rope |= {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    with pytest.raises(BadInput, match="changes this model's rope"):
        search(tiny.folder(tmp_path, head_dim=16, rope_parameters=rope), seq=64, batch=8, batching="sorted", data=ROWS)


@pytest.mark.parametrize("batching", ["sorted", "flat"])
def test_neftune_keeps_its_strength(batching, monkeypatch):
    monkeypatch.setattr(DistinctTokens, "has_unforeseen_hooks", lambda _: False)  # Or the one below ends regrouping.

    def noise_of(trainer):
        squares = []

        def see(_, __, inputs):
            ids[:] = [inputs["input_ids"]]

        def compare(_, args, kwargs):
            noise = (args[0] if args else kwargs["hidden_states"]) - trainer.model.get_input_embeddings().weight[ids[0]]
            squares.append(noise[ids[0] != tiny.tokenizer().pad_token_id].detach().square().flatten())

        ids = []
        trainer.model.register_forward_pre_hook(see, with_kwargs=True)
        find_layers(trainer.model)[0].register_forward_pre_hook(compare, with_kwargs=True)
        trainer.train()
        return torch.cat(squares).mean().sqrt().item()

    plain, dynamic = (trainer_of(tiny.model(), max_steps=4, neftune_noise_alpha=5) for _ in range(2))
    with_dynamic_batching(
        dynamic, batching, budgets=BUDGETS.model_copy(update={"budgets": ((0, 110),), "safest_depth": 0})
    )
    assert noise_of(dynamic) == pytest.approx(noise_of(plain), rel=0.02)


def test_a_hook_that_a_layer_gets_after_tuning_is_shown_no_more_than_the_fixed_split():
    trainer, rows = trainer_of(tiny.model(), max_steps=2), []
    with_dynamic_batching(trainer, "flat")
    find_layers(trainer.model)[1].register_forward_hook(lambda _, __, output: rows.append(len(output)))
    with pytest.warns(UserWarning, match="A hook was added"):
        trainer.train()
    assert set(rows) == {trainer.args.train_batch_size}


def test_padding_of_a_kind_that_was_not_checked_keeps_the_fixed_split():
    tokenizer = tiny.tokenizer()
    tokenizer.padding_side = "left"
    rows, collator = tiny.token_rows(LENGTHS), transformers.DataCollatorForSeq2Seq(tokenizer)
    plain, dynamic = (trainer_of(tiny.model(), rows, collator, max_steps=2) for _ in range(2))
    with_dynamic_batching(dynamic, "flat", budgets=BUDGETS.model_copy(update={"padding": ()}))
    with pytest.warns(UserWarning, match="keeps fixed micro-batches"):
        plain.train(), dynamic.train()
    assert_same_run(plain, dynamic)


def test_rows_without_labels_are_predicted():
    rows = [{"input_ids": row["input_ids"]} for row in ROWS]
    plain, dynamic = (trainer_of(tiny.model()) for _ in range(2))
    with_dynamic_batching(dynamic, "sorted")
    assert dynamic.predict(rows).predictions == pytest.approx(plain.predict(rows).predictions)


@pytest.mark.parametrize(("batching", "accumulation"), [("sorted", 1), ("sorted", 4), ("flat", 4)])
def test_sft_trainers_metrics_do_not_favour_short_rows(batching, accumulation):
    import datasets
    import trl

    # A model that has learnt to repeat a token is right on the short rows alone.
    easy = [{"input_ids": [7] * len(row["input_ids"])} if len(row["input_ids"]) < 20 else row for row in ROWS]
    rows = datasets.Dataset.from_list([{"input_ids": row["input_ids"][:50]} for row in easy])
    sizes = {"per_device_train_batch_size": 44 // accumulation, "gradient_accumulation_steps": accumulation}
    sizes |= {"per_device_eval_batch_size": 44, "max_steps": 5, "logging_steps": 1}
    fields = QUIET | sizes | {"logging_strategy": "steps", "optim": "sgd", "learning_rate": 0.3, "bf16": False}
    plain, dynamic = (
        trl.SFTTrainer(tiny.model(), trl.SFTConfig("out", use_cpu=True, **fields), None, rows, rows, tiny.tokenizer())
        for _ in range(2)
    )
    with_dynamic_batching(dynamic, batching)
    plain.train(), dynamic.train()
    assert_same_run(plain, dynamic)
    accuracy = plain.evaluate()["eval_mean_token_accuracy"]
    assert 0.05 < accuracy == pytest.approx(dynamic.evaluate()["eval_mean_token_accuracy"])


def test_dynamic_batching_goes_only_to_a_trainer_with_the_loss_that_it_was_checked_with():
    def is_dynamic(trainer, checked_with):
        script = ScriptFacts(trainer_class="Trainer", users_code=checked_with)
        where = {"workload": Workload(model="tiny", seq=60, script=script), "device": "cpu", "layers": 3}
        equip_users_trainer(
            SupervisedBuilder(candidate=Candidate(batching="flat"), dynamic_batching=BUDGETS, **where), trainer
        )
        return getattr(trainer, "splitter", None) is not None

    own, patched = trainer_of(tiny.model(), kind=MeanOverRows), trainer_of(tiny.model())
    assert is_dynamic(own, "MeanOverRows.compute_loss") and is_dynamic(patched, None)
    patched.compute_loss = own.compute_loss
    for trainer in (own, patched):
        with pytest.warns(UserWarning, match="was not checked with"):
            assert not is_dynamic(trainer, None)


@pytest.mark.parametrize(
    ("config", "length"),
    [
        ({"rope_scaling": {"type": "longrope"}, "original_max_position_embeddings": 4096}, 4096),
        ({"rope_parameters": {"rope_type": "longrope", "original_max_position_embeddings": 8192}}, None),
        ({"rope_parameters": {"full_attention": {"rope_type": "dynamic"}}, "max_position_embeddings": 2048}, 2048),
        ({"rope_parameters": {"rope_type": "yarn", "original_max_position_embeddings": 4096}}, None),
    ],
)
def test_a_rope_that_follows_the_longest_row_of_a_batch_is_known(config, length):
    assert Workload(model="tiny", seq=8192, config=config).rope_switch == length
