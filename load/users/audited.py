"""A caller that never pauses, and keeps every receipt. `load.receipts.locust` starts it."""

import os
import random
import time
from itertools import count
from pathlib import Path

import locust
import msgspec

from load import receipts

PLAN = msgspec.json.decode(os.environ[receipts.PLAN_VARIABLE], type=receipts.Plan)
AFTER_FAILURE_S = 0.2

_seeds = count(os.getpid() << 32)  # no prompt comes twice, or it would be cached


class Audited(locust.User):
    @locust.task
    def ask(self) -> None:
        seed = next(_seeds)
        draw = random.Random(seed)
        url, key, model = map(draw.choice, (PLAN.urls, PLAN.keys, PLAN.models))
        tokens, streams = draw.randint(*PLAN.tokens), draw.random() < PLAN.streamed_share
        receipt = receipts.call(url, key, model, seed, tokens, streams, **PLAN.fields)
        with Path(PLAN.path).open("ab") as file:
            file.write(msgspec.json.encode(receipt) + b"\n")
        if receipt.error:
            time.sleep(AFTER_FAILURE_S)
