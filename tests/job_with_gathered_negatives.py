"""For torchrun: a loss with `gather_across_devices`, cached and not. Each rank prints how far tuning moves it."""

import embedders
import numpy as np
from leaving import leave_the_job
from sentence_transformers.sentence_transformer import losses


def script(kind):
    model = embedders.encoder()
    data = embedders.table(64, anchor=6, positive=24)
    return embedders.build(model, kind(model, gather_across_devices=True), data, max_steps=4)


if __name__ == "__main__":
    for kind in (losses.MultipleNegativesRankingLoss, losses.CachedMultipleNegativesRankingLoss):
        own = script(kind)
        start = embedders.weights_of(own)
        own.train()
        expected = embedders.weights_of(own)
        tuned = embedders.with_winner(script(kind), gradient_caching=3, batching="flat")
        tuned.train()
        apart = np.linalg.norm(embedders.weights_of(tuned) - expected) / np.linalg.norm(expected - start)
        print(f"apart by {apart:.2e};", flush=True)
    leave_the_job()
