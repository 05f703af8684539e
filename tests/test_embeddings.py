"""sentence-transformers' trainers learn the same, tuned or not. The library's own run is the reference."""

import re
import subprocess
import sys
from pathlib import Path

import embedders
import numpy as np
import peft
import pytest
import tiny
import torch
import transformers
from embedders import build, encoder, table, weights_of, with_winner

import autofit
from autofit.api.script_data import ScriptData
from autofit.errors import BadInput
from autofit.spec.settings import Settings
from autofit.trainers.script import BuiltScript
from autofit.tuning.key import code_parts
from autofit.tuning.workload import workload_of

pytestmark = pytest.mark.slow  # Importing the library alone takes seconds.

FLAT_GROUPS = {"gradient_caching": 3, "batching": "flat"}


@pytest.fixture(scope="module")
def losses():
    return pytest.importorskip("sentence_transformers.sentence_transformer.losses")


def triplets():
    return table(anchor=6, positive=24, negative=20)


def in_batch_negatives(losses, model_type="bert", **fields):
    model = encoder(model_type)
    return build(model, losses.MultipleNegativesRankingLoss(model), triplets(), **fields)


def with_prompts_and_sampler(losses):
    fields = {"prompts": {"anchor": "w1 w2 w3 "}, "batch_sampler": "no_duplicates", "gradient_accumulation_steps": 2}
    evaluation = {"eval_strategy": "steps", "eval_steps": 5, "more": {"eval_dataset": table(12, a=30, b=9)}}
    return in_batch_negatives(losses, **fields, **evaluation)


def causal(losses):
    return in_batch_negatives(losses, "llama")


def matryoshka(losses):
    model = encoder()
    loss = losses.MatryoshkaLoss(model, losses.MultipleNegativesRankingLoss(model), [32, 16, 8], n_dims_per_step=2)
    return build(model, loss, triplets())


def adaptive_layers(losses):
    model = encoder()
    return build(model, losses.Matryoshka2dLoss(model, losses.MultipleNegativesRankingLoss(model), [32, 8]), triplets())


def cached_matryoshka(losses):
    model = encoder()
    cached = losses.CachedMultipleNegativesRankingLoss(model, mini_batch_num_tokens=500)
    return build(model, losses.MatryoshkaLoss(model, cached, [32, 8]), triplets())


def with_adapters(losses):
    model = encoder()
    torch.manual_seed(0)
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["query", "value"], init_lora_weights=False))
    return build(model, losses.MultipleNegativesRankingLoss(model), triplets(), learning_rate=1.0)


def guided(losses):
    model = encoder()
    return build(model, losses.GISTEmbedLoss(model, encoder(num_hidden_layers=1), temperature=0.1), triplets())


def several_sets(losses, **fields):
    model = encoder()
    data = {"pairs": table(40, anchor=5, positive=24), "classes": table(24, [0, 1, 2], a=30, b=30)}
    data["triplets"] = table(24, anchor=4, positive=9, negative=9)
    loss = {
        "pairs": losses.MultipleNegativesRankingLoss(model),
        "classes": losses.SoftmaxLoss(model, 32, 3),
        "triplets": losses.CachedMultipleNegativesRankingLoss(model, mini_batch_size=8),
    }
    return build(model, loss, data, **fields)


def reranker(_, name="MultipleNegativesRankingLoss"):
    from sentence_transformers.cross_encoder import losses

    model = embedders.cross_encoder(initializer_range=0.2)
    return build(model, getattr(losses, name)(model, num_negatives=2), table(query=6, answer=20))


def cached_reranker(losses):
    return reranker(losses, "CachedMultipleNegativesRankingLoss")


def listwise_reranker(_):
    import datasets
    from sentence_transformers.cross_encoder import losses

    documents = [embedders.texts(2 + row % 3, 5 + row % 17, row) for row in range(40)]
    labels = [[1.0] + [0.0] * (len(each) - 1) for each in documents]
    data = datasets.Dataset.from_dict({"query": embedders.texts(40, 6, 0), "documents": documents, "labels": labels})
    model = embedders.cross_encoder(initializer_range=0.2)
    return build(model, losses.ListNetLoss(model), data)


def seeded(script, losses):
    torch.manual_seed(0)
    return script(losses)


def logged_numbers(trainer):
    logs = trainer.state.log_history
    return [value for entry in logs for name, value in entry.items() if name in ("loss", "grad_norm", "eval_loss")]


def assert_learns_the_same(tuned, own):
    start = weights_of(own)
    for trainer in (own, tuned):
        transformers.set_seed(0)  # Some losses draw their negatives, or their dimensions.
        trainer.train()
    assert tuned.state.global_step == 10
    moved = np.linalg.norm(weights_of(own) - start)
    assert np.linalg.norm(weights_of(tuned) - weights_of(own)) < 1e-3 * moved
    assert logged_numbers(tuned) == pytest.approx(logged_numbers(own), rel=2e-3, abs=1e-4)


def shapes_in_first_layer(trainer, monkeypatch):
    """Record, without a hook that tuning would notice, the rows and positions of the first layer's calls."""
    from autofit.models.layers import find_layers

    shapes, first = [], find_layers(trainer.model)[0]
    weight = next(module.weight for module in first.modules() if isinstance(module, torch.nn.Linear))
    linear = torch.nn.functional.linear

    def recorded(hidden, used, *others):
        if used is weight and torch.is_grad_enabled():
            shapes.append(tuple(hidden.shape[:2]))
        return linear(hidden, used, *others)

    monkeypatch.setattr(torch.nn.functional, "linear", recorded)
    return shapes


@pytest.mark.parametrize(
    "script",
    [
        *(in_batch_negatives, with_prompts_and_sampler, causal, matryoshka, adaptive_layers, cached_matryoshka),
        *(with_adapters, guided, several_sets, reranker, cached_reranker, listwise_reranker),
    ],
)
def test_ten_steps_in_groups_without_padding_end_at_the_librarys_weights_and_logs(script, losses, monkeypatch):
    tuned = with_winner(seeded(script, losses), **FLAT_GROUPS)
    shapes = shapes_in_first_layer(tuned, monkeypatch)
    assert_learns_the_same(tuned, seeded(script, losses))
    assert max(rows * width for rows, width in shapes) <= 3 * 32  # Three of the longest texts.
    tuned.splitter.distinct.verify()
    assert tuned.splitter.distinct.computed.total < 0.9 * tuned.splitter.distinct.seen.total


@pytest.mark.parametrize(
    "knobs", [{"gradient_caching": 3}, {"batching": "flat", "checkpointing": "non-reentrant", "checkpoint_layers": 1}]
)
def test_each_saving_alone_ends_at_the_librarys_weights(knobs, losses):
    assert_learns_the_same(with_winner(in_batch_negatives(losses), **knobs), in_batch_negatives(losses))


def test_a_loss_that_caches_gets_the_size_as_its_mini_batch_and_runs_each_row_only_twice(losses, monkeypatch):
    tuned = with_winner(cached_matryoshka(losses), gradient_caching=4)
    assert (tuned.loss.loss.mini_batch_size, tuned.loss.loss.mini_batch_num_tokens) == (4, None)
    shapes = shapes_in_first_layer(tuned, monkeypatch)
    tuned.train()
    assert [rows for rows, _ in shapes] == [4] * 10 * 3 * 2  # Steps, columns and mini-batches, with a graph.


@pytest.mark.parametrize("caches", [False, True])
def test_with_dropout_the_gradient_is_that_of_the_loss_that_was_computed(caches, losses):
    """The reference is a finite difference, with the same draws of dropout."""
    model = encoder(hidden_dropout_prob=0.3, attention_probs_dropout_prob=0.3).double()
    kind = losses.CachedMultipleNegativesRankingLoss if caches else losses.MultipleNegativesRankingLoss
    trainer = with_winner(build(model, kind(model), triplets()), **FLAT_GROUPS)
    batch = next(iter(trainer.get_train_dataloader()))
    model.train()

    def loss_after(shift):
        with torch.no_grad():
            weight.add_(shift)
        model.zero_grad()
        torch.manual_seed(0)
        with trainer.splitter.distinct.running():
            loss = trainer.compute_loss(model, dict(batch))
            loss.backward()
        return loss.item()

    weight = model[0].model.encoder.layer[0].intermediate.dense.weight
    loss_after(0)
    gradient = weight.grad.clone()
    step = 1e-3 * gradient / gradient.norm()
    above, below = loss_after(step), loss_after(-2 * step)
    assert (above - below) / 2e-3 == pytest.approx(gradient.norm().item(), rel=0.01)


@pytest.mark.parametrize("caches", [False, True])
def test_a_step_that_runs_out_in_backward_runs_again_and_is_logged_once(caches, losses, monkeypatch):
    class WithParts(torch.nn.Module):
        def __init__(self, model):
            super().__init__()
            kind = losses.CachedMultipleNegativesRankingLoss if caches else losses.MultipleNegativesRankingLoss
            self.inner = kind(model)

        def forward(self, features, labels):
            return {"ranking": self.inner(features, labels)}

    def script():
        model = encoder()
        return build(model, WithParts(model), triplets(), logging_steps=5)

    own, tuned = script(), with_winner(script(), gradient_caching=4, batching="flat")
    failures, linear = [], torch.nn.functional.linear

    def failing(*arguments):
        is_in_backward = torch._C._current_graph_task_id() != -1
        if is_in_backward and tuned.state.global_step == 2 and len(failures) < 2:
            failures.append(1)
            raise RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 64 bytes.")
        return linear(*arguments)

    monkeypatch.setattr(torch.nn.functional, "linear", failing)
    assert_learns_the_same(tuned, own)
    assert len(failures) == 2 and tuned.state.log_history[0]["oom_recoveries"] == 1
    assert tuned.state.log_history[0]["ranking"] == pytest.approx(own.state.log_history[0]["ranking"], abs=2e-4)


def sample_of(trainer):
    script = BuiltScript.of(trainer)
    data = ScriptData(script, {"train_dataset": trainer.train_dataset}, workload_of(script, Settings()), Settings())
    return data.finish(None, None)[1].sample


def worst_shapes(trainer):
    batches = (trainer.data_collator([kept.row for kept in batch]) for batch in sample_of(trainer).worst_batches(8))
    return {
        (batch.get("dataset_name"), *(ids.shape[1] for name, ids in batch.items() if name.endswith("input_ids")))
        for batch in batches
    }


def test_each_data_set_has_a_worst_batch_with_every_columns_longest_text_and_its_prompt(losses):
    """The tokenizer's chat template adds two tokens to a text, and two more to a prompt."""
    trainer = several_sets(losses, prompts={"pairs": {"anchor": "a b "}})
    assert worst_shapes(trainer) == {("pairs", 11, 26), ("classes", 32, 32), ("triplets", 6, 11, 11)}


def test_the_longest_texts_of_different_rows_meet_in_the_worst_batch(losses):
    import datasets

    data = datasets.Dataset.from_dict({"a": [tiny.words(9), "w1", "w2"], "b": ["w1", tiny.words(20), "w2"]})
    model = encoder()
    assert worst_shapes(build(model, losses.MultipleNegativesRankingLoss(model), data)) == {(None, 11, 22)}


def test_a_stream_that_is_not_read_whole_is_judged_at_the_models_limit(losses, monkeypatch):
    monkeypatch.setattr("autofit.data.text_columns.STREAM_ROWS", 20)
    model = encoder()
    model.max_seq_length = 50
    trainer = build(model, losses.MultipleNegativesRankingLoss(model), table(a=6, b=9).to_iterable_dataset())
    assert worst_shapes(trainer) == {(None, 50, 50)}


def test_the_key_sees_the_loss_its_settings_and_its_guide(losses):
    def key(make_loss):
        model = encoder()
        return str(code_parts(BuiltScript.of(build(model, make_loss(model), triplets())), []))

    ranking, cached = losses.MultipleNegativesRankingLoss, losses.CachedMultipleNegativesRankingLoss
    makers = [
        ranking,
        lambda model: ranking(model, directions=("query_to_doc", "doc_to_query")),
        cached,
        lambda model: cached(model, mini_batch_size=4),
        lambda model: losses.MatryoshkaLoss(model, cached(model), [32, 8]),
        lambda model: losses.MatryoshkaLoss(model, cached(model), [32, 16, 8]),
        lambda model: losses.GISTEmbedLoss(model, encoder()),
        lambda model: losses.GISTEmbedLoss(model, encoder(num_hidden_layers=1)),
    ]
    keys = list(map(key, makers))
    assert len(set(keys)) == len(makers)
    assert [key(makers[4]), key(makers[6])] == [keys[4], keys[6]]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"micro_batch": 4}, "takes no micro_batch"),
        ({"batch": 4}, "takes no effective_batch"),
        ({"seq": 8}, "model.max_seq_length"),
        ({"batching": "sorted"}, "other negatives"),
    ],
)
def test_what_would_change_the_batch_is_refused(keywords, message, losses, tuning):
    with pytest.raises(BadInput, match=message):
        autofit.tune_trainer(in_batch_negatives(losses), **keywords)


def test_what_trials_would_mismeasure_is_refused_by_name(losses, tuning):
    import sentence_transformers

    def in_twenties(dataset, **_):
        return torch.utils.data.BatchSampler(range(len(dataset)), 20, drop_last=False)

    with pytest.raises(BadInput, match="batch_sampler makes a batch of 20 rows"):
        autofit.tune_trainer(in_batch_negatives(losses, batch_sampler=in_twenties))

    trainer = in_batch_negatives(losses)
    trainer.train_dataset = trainer.train_dataset.add_column("picture", [{"path": "a.png"}] * 84)
    with pytest.raises(BadInput, match="Column picture of train_dataset holds a dict"):
        autofit.tune_trainer(trainer)

    with pytest.raises(BadInput, match=re.escape("Build it, and call autofit.tune_trainer")):
        autofit.tune(trainer.model, trainer.args)

    trainer.__class__ = sentence_transformers.SparseEncoderTrainer
    with pytest.raises(BadInput, match="SparseEncoderTrainer is not measured"):
        autofit.tune_trainer(trainer)


def test_a_job_is_refused_if_only_some_of_the_losses_that_gather_cache(losses):
    script = BuiltScript.of(several_sets(losses))
    script.parallel = "ddp"
    script.parts["loss"]["pairs"].gather_across_devices = True
    script.refuse_unbuildable()
    script.parts["loss"]["triplets"].gather_across_devices = True
    with pytest.raises(BadInput, match="pairs, triplets have gather_across_devices"):
        script.refuse_unbuildable()


def test_two_ranks_that_gather_their_negatives_end_at_the_librarys_weights(losses):
    job = Path(__file__).with_name("job_with_gathered_negatives.py")
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2", str(job)]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=300)
    differences = [float(found) for found in re.findall(r"apart by ([-+.\de]+);", ended.stdout)]
    assert len(differences) == 4 and max(differences) < 1e-3, ended.stdout + ended.stderr


def test_no_module_of_autofit_imports_the_library():
    sources = Path(autofit.__file__).parent.rglob("*.py")
    importing = re.compile(r"^\s*(from|import) sentence_transformers", re.MULTILINE)
    assert not [file.name for file in sources if importing.search(file.read_text())]


def test_one_line_rescues_a_script_that_runs_out_of_memory(losses, elsewhere, tmp_path):
    row = embedders.rescue("cpu", elsewhere, {"out": tmp_path, "trials": 1, "batching": "fixed"}, max_steps=4)
    assert row["rescued"], row


def test_a_search_over_several_sets_is_exact_leaves_the_evaluator_out_and_is_reused(losses, tuning):
    from sentence_transformers.sentence_transformer.evaluation import TripletEvaluator

    def script():
        torch.manual_seed(0)
        evaluation = {"eval_dataset": {"pairs": table(12, anchor=5, positive=9)}}
        evaluation["evaluator"] = TripletEvaluator(["w1"], ["w2"], ["w3"])
        return several_sets(losses, more=evaluation, eval_strategy="steps", eval_steps=5, save_strategy="steps")

    keywords = {"memory": "1GiB", "gradient_caching": 4, "checkpointing": "none", "batching": "fixed"}
    result = autofit.tune_trainer(script(), **keywords)
    assert result.best.gradient.is_exact and result.best.evaluation.batch == 8
    assert "Trials do not run your TripletEvaluator" in str(result)

    restarted = script()
    assert autofit.tune_trainer(restarted, **keywords).folder == result.folder
    assert restarted.loss["triplets"].mini_batch_size == 4
    assert_learns_the_same(restarted, script())
