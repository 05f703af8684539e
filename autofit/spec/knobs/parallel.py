"""How several processes share one job, and how that job is started."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from autofit.spec.knobs.knob import Candidate, Knob, Option, Rule, SearchContext, Workload, WorkloadSettings
from autofit.spec.knobs.method import LISA_METHODS

ACCELERATE_FILE = "accelerate.yaml"


class Parallel(Knob):
    """how a job of several processes holds the model"""

    name = "parallel"
    spellings = {"fsdp2": "fsdp"}
    is_optional = True
    needs_reload = True
    options = (
        Option("ddp", label="DDP", meaning="each device holds the whole model", needs_own_worker=True),
        Option("fsdp", label="FSDP", meaning="the model is sharded across the devices", needs_own_worker=True),
    )
    is_for = "a job of several processes. Add processes=2 or more"

    def exists(self, settings: WorkloadSettings) -> bool:
        return settings.processes > 1

    def arguments(self, candidate: Candidate, workload: Workload, layers: int) -> Mapping[str, Any]:
        owner = workload.owner
        if candidate.parallel == "fsdp":
            # Without it, each rank would hold the whole gradient while it accumulates.
            sharding = {"accelerator_config": {"gradient_accumulation_kwargs": {"sync_each_batch": True}}}
            if self.name in owner.fixed_knobs:  # The user's job has its own way to shard.
                return sharding
            return {"fsdp": True, "fsdp_config": {"version": 2}, **sharding}
        # The search for unused weights costs time, and causal models use them all.
        may_leave_some = owner.finds_unused_weights
        if may_leave_some is None:
            may_leave_some = not workload.task_type.is_causal
        # It fails under reentrant checkpointing, and reads the logits that the chunked loss would spare.
        can_search = candidate.checkpointing != "reentrant" and candidate.loss != "chunked"
        return {"ddp_find_unused_parameters": may_leave_some and can_search}

    def rules(self, context: SearchContext) -> Iterator[Rule]:
        def under_fsdp(reason: str, breaks: Callable[[Candidate], object]) -> Rule:
            return Rule(reason, lambda c: c.parallel == "fsdp" and breaks(c))

        if context.workload.processes > 1:
            reason = "LISA changes which weights train, and DDP and FSDP settle that once, keeping gradients for all"
            yield Rule(reason, lambda c: c.method in LISA_METHODS)
        if not context.device.type.supports("fsdp"):
            yield Rule(
                "on CPUs, a stock Trainer runs DDP when asked for FSDP",
                lambda c: c.parallel == "fsdp",
                unless_named=(self.name,),
            )
        yield under_fsdp("FSDP leaves 4-bit weights whole on every rank", lambda c: c.method == "qlora")
        yield under_fsdp(
            "bitsandbytes' optimizers cannot update sharded weights", lambda c: c.optimizer.is_bitsandbytes
        )
        yield under_fsdp(
            "this optimizer cannot update sharded weights, so it needs parallel=ddp",
            lambda c: not (c.optimizer.can_shard or c.optimizer.is_bitsandbytes),
        )
        yield under_fsdp("torch.compile is not measured under FSDP", lambda c: c.compile)
        if not context.workload.is_users_job:  # A user's precision is not searched, and their trials do as they would.
            yield under_fsdp(
                "under autocast, FSDP keeps the weights that train in fp32",
                lambda c: c.autocast != "none" and c.trainable_dtype != "fp32",
            )


def launch_command(processes: int) -> str:
    return f"torchrun --standalone --nproc-per-node {processes} train.py"


def accelerate_config(candidate: Candidate, processes: int) -> dict[str, Any]:
    """Return accelerate's file for the job. FSDP is in the arguments, so that both launchers run the same job.

    MULTI_GPU is accelerate's name for torchrun, on CPUs too: its MULTI_CPU needs MPI.
    """
    return {
        "compute_environment": "LOCAL_MACHINE",
        "distributed_type": "MULTI_GPU",
        "num_machines": 1,
        "num_processes": processes,
        "mixed_precision": candidate.autocast.replace("none", "no"),
    }
