"""What differs between a CPU and a CUDA card. No other package asks which of the two it has.

types.py says what each can do, and out_of_memory.py what counts as an OOM. A worker opens a device (opening.py), and
caps and measures it through protocol.py. gpus.py has the cards that a plan predicts for.
"""
