"""Written by scripts/reference, from the declared settings and knobs."""

from collections.abc import Collection
from os import PathLike
from typing import TypeAlias, TypedDict

import torch

_Value: TypeAlias = bool | int | str | torch.dtype

class TuningKeywords(TypedDict, total=False):
    seq: int | str | Collection[int | str] | None
    """sequence length: 8192, 8k, 2k,8k or max; data is cut to it"""
    target_seq: int | str | None
    """target tokens (as seq); grpo: longest completion"""
    effective_batch: int | str | None
    """sequences per step; also batch (32)"""
    task: str | PathLike[str] | None
    """causal-lm, seq2seq, classification, masked-lm"""
    columns: object
    """of the data: prompt:question,completion:answer,ignore:notes"""
    rows: int | str | None
    """rows in an epoch, for the run's time: 50k (the data's)"""
    epochs: float | str | None
    """for the run's time (1, or your trainer's)"""
    seed: int | str | None
    """for random weights, data and tpe (0)"""
    data: object
    """a file, a folder or a hub id (full-length random rows)"""
    eval_data: object
    """the same, for the evaluation"""
    subset: str | PathLike[str] | None
    """of a hub data set"""
    split: str | PathLike[str] | None
    """of the data (train)"""
    device: str | PathLike[str] | None
    """auto, cuda, cuda:N, cpu"""
    price: object
    """of a card for an hour: 2.5, or h100:2.5,l4:0.7 in a plan"""
    memory: int | str | None
    """24GiB, 24GB, 600MiB (what is free now)"""
    headroom: object
    """memory kept unused: a share or a size (5%)"""
    allow_spill: bool | str | None
    """leave paged state out of the budget (false)"""
    prefer: str | PathLike[str] | None
    """speed, or quality: least change to learning"""
    sampler: str | PathLike[str] | None
    """guided, grid, tpe"""
    time: float | str | None
    """a hard limit: 90s, 10m, none (a GPU search announces its time, 5m at least)"""
    trials: int | str | None
    """limit on the settings to try, beside the baseline's"""
    frontier_trials: int | str | None
    """extra trials below the budget (0)"""
    out: str | PathLike[str] | None
    """the run's folder; the same command resumes it"""
    micro_batch: _Value | Collection[_Value] | None
    """rows in one forward pass: a divisor of the batch"""
    accumulation: _Value | Collection[_Value] | None
    """micro-batches in a step; giving it fixes micro_batch"""
    checkpointing: _Value | Collection[_Value] | None
    """gradient checkpointing, and torch's mode for it"""
    checkpoint_layers: _Value | Collection[_Value] | None
    """how many layers are checkpointed, or all"""
    checkpoint_tower_layers: _Value | Collection[_Value] | None
    """how many layers of a tower that trains are checkpointed; none, half and all are searched"""
    autocast: _Value | Collection[_Value] | None
    """mixed precision; also bf16=true and fp16=true"""
    optim: _Value | Collection[_Value] | None
    """the optimizer; it also takes adafactor, sgd and Trainer's other names"""
    loss: _Value | Collection[_Value] | None
    """chunked is the low-memory loss, which never holds all the logits"""
    precompute_ref_log_probs: _Value | Collection[_Value] | None
    """DPO: run the reference once over the data, before training, at a batch of its own"""
    generation_batch: _Value | Collection[_Value] | None
    """GRPO: completions that are generated at once; auto takes them all if that fits, and else the most that do"""
    gradient_caching: _Value | Collection[_Value] | None
    """rows that the backbone runs at once, twice, while the loss sees the whole micro-batch; true searches them"""
    recompute: _Value | Collection[_Value] | None
    """what a checkpointed layer recomputes: all, all but attention, or only norms and pointwise operations"""
    offload: _Value | Collection[_Value] | None
    """keep checkpointed activations in host memory"""
    lora_forward: _Value | Collection[_Value] | None
    """lean keeps one copy of an adapter's input, and recomputes less"""
    mlp: _Value | Collection[_Value] | None
    """tiled runs each MLP on an eighth of the sequence at a time, and again in backward"""
    backward: _Value | Collection[_Value] | None
    """trimmed ends the backward pass at the lowest weight that trains"""
    compile: _Value | Collection[_Value] | None
    """torch.compile: regional compiles one layer for all that are alike, and true the whole model"""
    batching: _Value | Collection[_Value] | None
    """sorted regroups each step's rows by length, and flat lays them end to end inside the model, with no padding"""
    share_prefixes: _Value | Collection[_Value] | None
    """with batching=flat, rows of a step that begin alike compute that prefix once"""
    micro_tokens: _Value | Collection[_Value] | None
    """the most tokens in a micro-batch of several rows, when batching is not fixed"""
    balance_ranks: _Value | Collection[_Value] | None
    """with dynamic batching under DDP, the ranks exchange a step's rows so that each has about as much work"""
    batch: int | str | None
    """another name for effective_batch"""
    max_length: int | str | Collection[int | str] | None
    """another name for seq"""
    max_seq_length: int | str | Collection[int | str] | None
    """another name for seq"""
    per_device_train_batch_size: _Value | Collection[_Value] | None
    """another name for micro_batch"""
    gradient_accumulation_steps: _Value | Collection[_Value] | None
    """another name for accumulation"""
    gradient_checkpointing: _Value | Collection[_Value] | None
    """another name for checkpointing"""
    optimizer: _Value | Collection[_Value] | None
    """another name for optim"""
    bf16: _Value | Collection[_Value] | None
    """another name for autocast"""
    bfloat16: _Value | Collection[_Value] | None
    """another name for autocast"""
    fp16: _Value | Collection[_Value] | None
    """another name for autocast"""
    global_batch_size: int | str | None
    """another name for effective_batch"""
    micro_batch_size: _Value | Collection[_Value] | None
    """another name for micro_batch"""
    sequence_len: int | str | Collection[int | str] | None
    """another name for seq"""
    cutoff_len: int | str | Collection[int | str] | None
    """another name for seq"""
    dataset: object
    """another name for data"""
    num_train_epochs: float | str | None
    """another name for epochs"""
    num_epochs: float | str | None
    """another name for epochs"""

class TuneKeywords(TuningKeywords, total=False):
    train_dataset: object
    eval_dataset: object
    data_collator: object
    processing_class: object
    callbacks: object
    compute_loss_func: object
    compute_metrics: object
    preprocess_logits_for_metrics: object
    optimizer_cls_and_kwargs: object
    peft_config: object
    formatting_func: object

class SearchKeywords(TuningKeywords, total=False):
    revision: str | PathLike[str] | None
    """branch, tag or commit of a hub model"""
    trust_remote_code: bool | str | None
    """run the model's own code (false)"""
    objective: str | PathLike[str] | None
    """sft; dpo or reward, on pairs; grpo, on prompts (sft)"""
    tokenizer: str | PathLike[str] | None
    """a folder or a hub id, for data (the model's own)"""
    assistant_only: bool | str | None
    """learn only the assistant's turns (false)"""
    images: int | str | None
    """for plan: images in a row, within seq (none)"""
    image_size: object
    """for plan: pixels, as 896 or 1024x768 (the model's)"""
    num_labels: int | str | None
    """classes, for classification"""
    trainer: str | PathLike[str] | None
    """transformers, or trl for SFTTrainer"""
    packing: bool | str | None
    """trl: several rows to a sequence (false)"""
    padding_free: bool | str | None
    """trl: a batch's rows end to end (false)"""
    lora_r: int | str | None
    """adapter rank (16)"""
    lora_alpha: float | str | None
    """adapter scale (32)"""
    lora_dropout: float | str | None
    """adapter dropout (0)"""
    lora_targets: object
    """module names (all-linear)"""
    modules_to_save: object
    """modules trained in full beside adapters"""
    use_dora: bool | str | None
    """DoRA: adapters learn a magnitude too (false)"""
    load_in_8bit: bool | str | None
    """QLoRA on 8-bit weights, in place of 4-bit ones (false)"""
    quantize_experts: bool | str | None
    """QLoRA: quantize fused experts too (true)"""
    unfrozen_parameters: object
    """method=full: patterns of the names that train (all)"""
    lisa_interval: int | str | None
    """steps between LISA's draws (20)"""
    processes: int | str | Collection[int | str] | None
    """devices to train on; plan compares 1,2,4 (1)"""
    num_generations: int | str | None
    """grpo: completions of each prompt (8)"""
    generation_batch_size: int | str | None
    """grpo: completions made for several steps (as batch)"""
    beta: float | str | None
    """grpo: above 0, a reference scores too (0)"""
    from_config: str | PathLike[str] | None
    """an axolotl, LLaMA-Factory, TRL or transformers file"""
    gpu: object
    """for plan: cards such as rtx-4090,h100 (common ones)"""
    calibration: str | PathLike[str] | None
    """for plan: a search on your GPU, to take its speed from"""
    strategy: str | PathLike[str] | None
    """auto, full, lisa, lora, qlora, or a YAML file"""
    weights: str | PathLike[str] | None
    """auto (real if on disk), real, random"""
    workers: int | str | None
    """trials side by side, on devices of their own (1)"""
    cluster: str | PathLike[str] | None
    """a Ray address: HOST:6379, ray://HOST:10001, auto"""
    method: _Value | Collection[_Value] | None
    """which weights train"""
    lisa_layers: _Value | Collection[_Value] | None
    """how many layers LISA trains at a time"""
    dtype: _Value | Collection[_Value] | None
    """the weights, as they are loaded"""
    adapter_dtype: _Value | Collection[_Value] | None
    """LoRA's adapters; in fp32 they keep more activations"""
    upcast: _Value | Collection[_Value] | None
    """QLoRA: peft's preparation, which makes whatever is not quantized fp32"""
    double_quant: _Value | Collection[_Value] | None
    """QLoRA: quantize the scales too, which saves 0.4 bits a weight"""
    attention: _Value | Collection[_Value] | None
    """the kernel; sdpa-repeat repeats grouped keys, for cards with no flash kernel"""
    cudnn_attention: _Value | Collection[_Value] | None
    """whether sdpa may use cuDNN's kernel; from the H100 on, both are timed if rows differ in length"""
    parallel: _Value | Collection[_Value] | None
    """how a job of several processes holds the model"""
    kernels: _Value | Collection[_Value] | None
    """Liger's fused Triton kernels"""
    allocator: _Value | Collection[_Value] | None
    """expandable segments leave fewer gaps between CUDA's tensors"""
    model_name_or_path: str | PathLike[str] | None
    """another name for model"""
    attn_implementation: _Value | Collection[_Value] | None
    """another name for attention"""
    lora_target_modules: object
    """another name for lora_targets"""
    num_gpus: int | str | Collection[int | str] | None
    """another name for processes"""
    num_processes: int | str | Collection[int | str] | None
    """another name for processes"""
    nproc_per_node: int | str | Collection[int | str] | None
    """another name for processes"""
    lora_rank: int | str | None
    """another name for lora_r"""
