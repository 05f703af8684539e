"""A confirmation's rollout: the most completions that can be generated, scored and rewarded at once.

Each is tried between two steps, where a run does it, on the longest prompt with the longest completion.
"""

import contextlib
import copy
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from autofit.devices.out_of_memory import unless_out_of_memory
from autofit.devices.own_process import total_bytes
from autofit.devices.protocol import Device, Peak
from autofit.hf import rollouts as trl
from autofit.models.layers import base_model, find_layers
from autofit.models.mixers import keeps_a_recurrent_state
from autofit.records.trial import RolloutSizes
from autofit.runner.failures import EvaluationDoesNotFit
from autofit.runner.messages import Job
from autofit.step.rollouts.making import reward_models_of, without_checkpointing
from autofit.trainers.held_models import models_of
from autofit.values import format_bytes

_MOST_SCORED_TOKENS = 16_384
"""A larger pass is no faster."""
_CHUNK_TOKENS = 16
_MOST_SAMPLED_TOKENS = 4 * _CHUNK_TOKENS
"""A longer completion is fed to the cache in chunks, which ends at the same size in far fewer calls."""
_SECONDS_BETWEEN_SIGNS = 2

_Work = Callable[[Any, Tensor], object]
"""Takes the trainer and the ids of some rows."""


class RolloutSizer:
    def __init__(self, job: Job, device: Device, *, budget_bytes: int, enter_phase: Callable[[str], None]) -> None:
        self._job = job
        self._device = device
        self._budget_bytes = budget_bytes
        self._enter_phase = enter_phase
        workload = job.context.workload
        evaluated = [sample.facts.inputs.longest for sample in job.inputs.evaluation_samples]
        self._tokens = max([workload.seq, *evaluated])
        self._completion_tokens = min(workload.target_seq or self._tokens, self._tokens - 1)
        self._peak = Peak(0)
        self._sizes: RolloutSizes | None = None

    def findings(self) -> dict[str, Any]:
        return {"rollout": self._sizes}

    def run(self, trainer: Any) -> Peak:
        """Find the sizes, and return the highest peak at those."""
        workload = self._job.context.workload
        count = max(trainer.args.generation_batch_size // workload.processes, workload.owner.evaluation_batch or 0)
        with without_checkpointing(trainer.model), torch.no_grad():
            generation_batch = self._generation_batch(trainer, count)
            most_scored = min(count, max(_MOST_SCORED_TOKENS // self._tokens, 1))
            scoring_batch = self._most_that_fit(trainer, "scoring", most_scored, self._score)
            if (rows := workload.owner.evaluation_batch) and trl.has_router_loss(trainer):  # That needs them whole.
                self._require(trainer, "scoring", rows, self._score, "per_device_eval_batch_size")
            reward_batch = None
            if reward_models_of(trainer):
                reward_batch = self._most_that_fit(trainer, "reward model", most_scored, self._reward)
        self._sizes = RolloutSizes(
            completions=count,
            tokens=self._tokens,
            generation_batch=generation_batch if generation_batch < count else None,
            scoring_batch=scoring_batch,
            reward_batch=reward_batch,
        )
        return self._peak

    def _generation_batch(self, trainer: Any, count: int) -> int:
        args = trainer.args
        named = self._job.candidate.generation_batch
        if args.use_vllm and args.vllm_mode == "colocate" and args.vllm_enable_sleep_mode:
            self._check_room_to_wake(trainer)  # Awake, it holds its share in the user's process, where that is counted.
        if named is None:
            return count
        if isinstance(named, int):
            self._require(trainer, "generation", min(named, count), self._generate, "generation_batch")
            return named
        return self._most_that_fit(trainer, "generation", count, self._generate)

    def _check_room_to_wake(self, trainer: Any) -> None:
        device = trainer.args.device
        share = int(trainer.args.vllm_gpu_memory_utilization * total_bytes(device))
        self._enter_phase("generation")
        if not self._fits(lambda: torch.ones(share, dtype=torch.uint8, device=device)):
            raise EvaluationDoesNotFit(
                f"vLLM wakes to take {format_bytes(share)} beside the weights and the optimizer's state. "
                "Lower vllm_gpu_memory_utilization"
            )

    def _require(self, trainer: Any, phase: str, rows: int, work: _Work, setting: str) -> None:
        with self._in_phase(trainer, phase):
            if not self._fits(lambda: work(trainer, self._random_rows(trainer, rows))):
                raise EvaluationDoesNotFit(f"it runs out of memory on {rows} rows at once. Lower {setting}")

    def _most_that_fit(self, trainer: Any, phase: str, rows: int, work: _Work) -> int:
        with self._in_phase(trainer, phase):
            while not self._fits(lambda: work(trainer, self._random_rows(trainer, rows))):  # noqa: B023
                if rows == 1:
                    raise EvaluationDoesNotFit(
                        f"it runs out of memory on one row of {self._tokens:,} tokens. Shorten the longest prompts, "
                        "or lower max_completion_length"
                    )
                rows = (rows + 1) // 2
        return rows

    def _fits(self, work: Callable[[], object]) -> bool:
        def measured() -> Peak:
            work()
            return self._device.peak()

        self._device.release()
        self._device.reset_peak()
        peak = unless_out_of_memory(measured, self._device.type)
        if peak is None or peak.total > self._budget_bytes:
            return False
        self._peak = self._peak.at_least(peak)
        return True

    @contextlib.contextmanager
    def _in_phase(self, trainer: Any, phase: str) -> Iterator[None]:
        """Announce the phase again as layers run. It takes far longer than a pass, and a silent worker has hung."""
        announced = time.monotonic()

        def announce(*_: object) -> None:
            nonlocal announced
            if time.monotonic() > announced + _SECONDS_BETWEEN_SIGNS:
                announced = time.monotonic()
                self._enter_phase(phase)

        self._enter_phase(phase)
        with contextlib.ExitStack() as hooks:
            for model in models_of(trainer).children():
                for layer in find_layers(model):
                    hooks.enter_context(layer.register_forward_pre_hook(announce))
            yield

    def _random_rows(self, trainer: Any, rows: int) -> Tensor:
        vocabulary = trainer.model.config.get_text_config().vocab_size
        shape = (rows, self._tokens)
        return torch.randint(vocabulary // 2, vocabulary * 7 // 8, shape, generator=torch.Generator().manual_seed(0))

    def _generate(self, trainer: Any, ids: Tensor) -> None:
        new_tokens = self._completion_tokens
        if trl.calls_tools(trainer):
            # A later turn's prompt holds the earlier ones, and may be completed in full again.
            ids = torch.cat([ids, ids[:, -new_tokens:]], dim=1)
        prompts = _with_one_shorter(ids[:, :-new_tokens])
        if new_tokens <= _MOST_SAMPLED_TOKENS or keeps_a_recurrent_state(base_model(trainer.model)):
            _generate_exactly(trainer, prompts, new_tokens)
            return
        _generate_exactly(trainer, prompts, 1)
        _generate_exactly(trainer, _with_one_shorter(ids[:, :-2]), 2, prefill_chunk_size=_CHUNK_TOKENS)

    def _score(self, trainer: Any, ids: Tensor) -> None:
        ids = ids.to(trainer.args.device)
        mask = torch.ones_like(ids)
        mask[0, -1] = 0  # A real batch has padding, and so a full mask.
        splitter = trainer.splitter
        is_always_packed = splitter and splitter.batcher and splitter.distinct
        with splitter.distinct.running() if is_always_packed else contextlib.nullcontext():
            trl.score(trainer, trainer.model, ids, mask, self._completion_tokens, has_entropy=True)

    def _reward(self, trainer: Any, ids: Tensor) -> None:
        for model in reward_models_of(trainer):
            config = model.config.get_text_config()
            positions = getattr(config, "max_position_embeddings", None)
            own_ids = (ids[:, :positions] % config.vocab_size).to(trainer.args.device)
            mask = torch.ones_like(own_ids)
            mask[0, -1] = 0
            model(input_ids=own_ids, attention_mask=mask)


def _with_one_shorter(ids: Tensor) -> list[list[int]]:
    """Return prompts that need padding, and so a full mask."""
    prompts: list[list[int]] = ids.tolist()
    if len(prompts) > 1 and len(prompts[0]) > 1:
        prompts[0].pop()
    return prompts


def _generate_exactly(trainer: Any, prompts: list[list[int]], new_tokens: int, **options: Any) -> None:
    config = copy.deepcopy(trainer.generation_config)
    vars(config).update(options, min_new_tokens=new_tokens, max_new_tokens=new_tokens)
    with mock.patch.object(trainer, "generation_config", config):
        trl.generate(trainer, prompts)
