# QLoRA: adapters on frozen 4-bit weights.
#
# Copy this file, edit it, and run `autofit search ... strategy=my.yaml`. One value pins a knob, as in `dtype: bf16`;
# a list is searched. A knob that is left out keeps the values that `autofit search --help` shows.

method: [qlora]
