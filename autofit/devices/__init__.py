"""The CPU and CUDA behind one protocol, each with its own constants, and the catalogue of cards."""
