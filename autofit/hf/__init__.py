"""Every private name, patch and version difference of the Hugging Face libraries and bitsandbytes.

tests/test_hf_contract.py lists the names. Nothing is imported here, so that `origin` and `versions` need no torch.
"""
