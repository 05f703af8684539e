# LoRA: adapters on frozen weights. Set their shape with lora_r= and lora_targets= on the command line.
#
# Copy this file, edit it, and run `autofit search ... strategy=my.yaml`. One value pins a knob; a list is searched.
# Values that cannot work on the device or the model are left out, with the reason.
# A knob that is not listed is searched as in auto.yaml.

method: [lora]

# Exact: these leave the gradients as they are.
micro_batch: any  # every divisor of the effective batch
checkpointing: [none, non-reentrant, reentrant]
checkpoint_layers: any  # `all` keeps to what plain TrainingArguments can say
attention: [sdpa, sdpa-repeat, flash_attention_2, eager]
loss: [standard, chunked]  # chunked never holds the full logits

# Numerics: half precision and 8-bit state change rounding.
optim: [adamw_torch_fused, adamw_torch, adamw_bnb_8bit, paged_adamw_8bit, paged_adamw_32bit]
dtype: [fp32, bf16, fp16]  # the weights as loaded
autocast: [none, bf16, fp16]
adapter_dtype: [fp32, bf16]  # fp32 adapters on half-precision weights keep more activations

# On CUDA, tried last and on the leader alone.
kernels: [stock, liger]
allocator: [default, expandable]
offload: [false, true]
compile: [false, true]
