"""The last line of a script that runs on several ranks."""

import os
import sys

import torch


def leave_the_job():
    """Exit without Python's teardown, in which one of gloo's threads now and then aborts the process."""
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)
