"""Running trials in workers, on a CPU or a CUDA device."""
