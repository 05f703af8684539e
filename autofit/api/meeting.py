"""The ranks of the user's job find each other, through its store. That takes no collective, and none of the card."""

import contextlib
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
_INVITATION = "invitation"


@contextlib.contextmanager
def meeting(args: TrainingArguments) -> Iterator[Ranks]:
    """Wait until every rank has called. An error inside the block, on any of them, is raised on all."""
    if args.world_size == 1:
        yield Ranks()
        return
    ranks = Ranks(distributed.get_rank(), distributed.get_world_size())
    store = job_store("tuning")
    with ranks.failing_together():
        if ranks.leads:
            _invite(ranks, store, args.ddp_timeout)
        else:
            ranks.accept(_invitation_in(store, args.ddp_timeout))
        yield ranks


def _invite(ranks: Ranks, store: distributed.Store, patience: float) -> None:
    host = os.environ.get("MASTER_ADDR") or socket.gethostname()
    try:
        with ranks.inviting(host, patience) as invitation:
            store.set(_INVITATION, json.dumps(invitation))
    finally:
        store.delete_key(_INVITATION)  # The next tuning, or the job's next start, must not find this one.


def _invitation_in(store: distributed.Store, patience: float) -> Invitation:
    deadline = time.monotonic() + patience
    while not store.check([_INVITATION]):  # The store's own `wait` is deaf to Ctrl-C.
        if time.monotonic() > deadline:
            raise not_every_rank(LEADER, patience)
        time.sleep(_POLL_SECONDS)
    return Invitation(*json.loads(store.get(_INVITATION)))
