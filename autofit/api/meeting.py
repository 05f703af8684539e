"""The ranks of the user's job find each other, through its store. That takes no collective, and none of the card."""

import contextlib
import itertools
import json
import os
import socket
import time
from collections.abc import Iterator

from torch import distributed
from transformers import TrainingArguments

from autofit.devices.ranks import job_store
from autofit.runner.ranks import LEADER, Invitation, Ranks, not_every_rank

_POLL_SECONDS = 0.02
_calls = itertools.count()


@contextlib.contextmanager
def meeting(args: TrainingArguments) -> Iterator[Ranks]:
    """Wait until every rank has called. An error inside the block, on any of them, is raised on all."""
    if args.world_size == 1:
        yield Ranks()
        return
    ranks = Ranks(distributed.get_rank(), distributed.get_world_size())
    store = job_store(f"tuning/{next(_calls)}")
    with ranks.failing_together():
        if ranks.leads:
            host = os.environ.get("MASTER_ADDR") or socket.gethostname()
            with ranks.inviting(host, args.ddp_timeout) as invitation:
                store.set("invitation", json.dumps(invitation))
        else:
            ranks.accept(_invitation_in(store, args.ddp_timeout))
        yield ranks


def _invitation_in(store: distributed.Store, patience: float) -> Invitation:
    deadline = time.monotonic() + patience
    while not store.check(["invitation"]):  # The store's own `wait` is deaf to Ctrl-C.
        if time.monotonic() > deadline:
            raise not_every_rank(LEADER, patience)
        time.sleep(_POLL_SECONDS)
    return Invitation(*json.loads(store.get("invitation")))
