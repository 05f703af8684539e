"""A plan's paragraphs on generation, for GRPO: its memory and its time, apart from training's."""

from autofit.records.prediction import Generation
from autofit.records.run import Run
from autofit.records.trial import Trial
from autofit.report.document import Paragraph, Section
from autofit.values import format_bytes


def generation_section(run: Run, best: Trial) -> Section:
    generation = best.prediction.generation if best.prediction else None
    if generation is None:
        return []
    return [Paragraph(_memory_text(run, generation)), Paragraph(_time_text(best, generation))]


def _memory_text(run: Run, generation: Generation) -> str:
    peaks = ", ".join(f"{phase} ~{format_bytes(size)}" for phase, size in generation.needed_bytes.items())
    text = (
        f"Memory by phase: {peaks}. The cache of keys and values takes ~{format_bytes(generation.cache_bytes)}, for "
        f"{generation.at_once} completions at {run.workload.at_its_longest().seq:,} tokens with their prompts."
    )
    if generation.at_once < generation.completions:
        text += (
            f" The {generation.completions} are generated in such pieces, which needs result.trainer() or "
            "autofit.tune_trainer. TRL alone would generate them all at once."
        )
    return text


def _time_text(best: Trial, generation: Generation) -> str:
    bound = "the card's memory bandwidth"
    if generation.waits_for_host:
        bound = "the CPU's launching of kernels"
    generating, training = (f"~{max(each, 0.1):,.1f} s" for each in (generation.seconds, generation.training_seconds))
    text = (
        f"Generation's time: {generating} a step. After one pass over the prompts, tokens come one at a time, at a "
        f"pace set by {bound}. Scoring and training take {training}. Speeds and times include both."
    )
    if best.run_seconds:
        share = generation.seconds / (generation.seconds + generation.training_seconds)
        text += f" Generation is about {share:.0%} of the run's time."
    return text
