"""Draws and scores tokens on the GPU, by the CPU's rules. Only the results go to the host."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sublet.engine.sampler import MASKED, Draw, SamplingMetadata, Scoring
from sublet.gpu_backend.runtime import Runtime
from sublet.gpu_backend.weights import require
from sublet.protocol.sampling import Logprobs

CHUNK = 256  # tokens. Weights are summed by chunk first, as a long running total is slow
LEAST_WEIGHT = 1e-30
NO_LOGIT = torch.finfo(torch.float32).min  # past a variant's vocabulary: below even MASKED


class Sampler:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> list[int | None]:
        if not draws:
            self._runtime.fetch(logits[:0])  # so that a pass's time is its own
            return []
        rows, metadata = self._rows(logits, draws), [draw.metadata for draw in draws]
        self._adjust(rows, metadata)
        self._mask(rows, metadata)
        peaks, tokens = rows.max(1, keepdim=True)
        is_finite = peaks.isfinite() & rows.amin(1, keepdim=True).isfinite()
        if any(one.sampling.temperature for one in metadata):
            tokens = self._draw(rows - peaks, tokens, metadata)
        drawn = self._runtime.fetch(torch.where(is_finite, tokens, -1))
        return [None if token < 0 else token for token in drawn.ravel().tolist()]

    def score(self, logits: Tensor, scorings: Sequence[Scoring]) -> list[Logprobs]:
        if not scorings:
            return []
        require(all(0 <= one.token < one.vocab_size for one in scorings), "no such token")
        rows, asked = (
            self._rows(logits, scorings),
            self._runtime.send([[one.token] for one in scorings]),
        )
        totals = rows.logsumexp(1, keepdim=True)
        is_finite = totals.isfinite() & rows.amin(1, keepdim=True).isfinite()
        best = rows.topk(min(max(one.top for one in scorings), rows.shape[1])).indices
        tokens = torch.hstack([asked, best])
        logprobs = (rows.gather(1, tokens) - totals).where(is_finite, torch.nan)
        # The asked token is known, so its rank travels in its place.
        ranks = 1 + (rows > rows.gather(1, asked)).sum(1, keepdim=True)
        numbers = torch.hstack([ranks, best]).double()
        scores, host = [], self._runtime.fetch(torch.stack([numbers, logprobs.double()], 1))
        for one, (ids, own) in zip(scorings, host.tolist(), strict=True):
            end = 1 + min(one.top, one.vocab_size)
            top = list(zip(map(int, ids[1:end]), own[1:end], strict=True))
            scores.append(Logprobs(own[0], top, int(ids[0])))
        return scores

    def _rows(self, logits: Tensor, asked: Sequence[Draw | Scoring]) -> Tensor:
        """A copy of each one's row, as wide as the largest vocabulary."""
        numbers, sizes = [one.row for one in asked], [one.vocab_size for one in asked]
        fits = min(numbers) >= 0 and max(numbers) < len(logits) and max(sizes) <= logits.shape[1]
        require(fits, "no such logits")
        rows = logits[:, : max(sizes)].index_select(0, self._runtime.send(numbers))
        if min(sizes) < max(sizes):
            tokens = torch.arange(max(sizes), device=rows.device)
            rows.masked_fill_(tokens >= self._runtime.send(sizes)[:, None], NO_LOGIT)
        return rows

    def _adjust(self, rows: Tensor, draws: list[SamplingMetadata]) -> None:
        """As `adjusted` does. Each change is some rows' tokens, with a value for each token."""
        repeats, penalties, biases = [], [], []
        for row, draw in enumerate(draws):
            sampling, prompt, answer = draw.sampling, draw.prompt, draw.answer
            if sampling.repetition_penalty != 1:
                repeats.append((row, dict.fromkeys(prompt + answer, sampling.repetition_penalty)))
            if answer:
                each, once = sampling.frequency_penalty, sampling.presence_penalty
                penalties.append((row, {t: -(each * n + once) for t, n in Counter(answer).items()}))
            if sampling.logit_bias:
                biases.append((row, sampling.logit_bias))
        flat, width = rows.view(-1), rows.shape[1]
        for changes in filter(None, (repeats, penalties, biases)):
            tokens = [np.fromiter(own, np.int64) for _, own in changes]
            require(all(((one >= 0) & (one < width)).all() for one in tokens), "no such token")
            places = [row * width + own for (row, _), own in zip(changes, tokens, strict=True)]
            at = self._runtime.send(np.concatenate(places))
            values = self._runtime.send([v for _, own in changes for v in own.values()], np.float32)
            old = flat[at]
            if changes is repeats:
                flat[at] = torch.where(old > 0, old / values, old * values)
            else:
                flat[at] = old + values

    def _mask(self, rows: Tensor, draws: list[SamplingMetadata]) -> None:
        masks = {row: draw.mask for row, draw in enumerate(draws) if draw.mask is not None}
        if not masks:
            return
        size, send = rows.shape[1] // 8 + 1, self._runtime.send
        packed = np.frombuffer(
            b"".join(one[:size].ljust(size, b"\0") for one in masks.values()), np.uint8
        )
        bits = send(packed, np.uint8).view(-1, size, 1) & send(1 << np.arange(8), np.uint8)
        at = send(list(masks))
        own = rows[at]
        rows[at] = own.where(bits.flatten(1)[:, : rows.shape[1]] != 0, own.clamp(max=MASKED))

    def _draw(self, logits: Tensor, likeliest: Tensor, draws: list[SamplingMetadata]) -> Tensor:
        """`logits` have their peaks at 0."""
        how = [draw.sampling for draw in draws]
        table = [
            (one.temperature, one.top_k, one.top_p, min(one.min_p, 1), draw.uniform)
            for one, draw in zip(how, draws, strict=True)
        ]
        settings = self._runtime.send(table, np.float64)
        temperature, top_k, top_p, min_p, _ = settings.float().T[..., None]
        weights, floor = logits.div_(temperature).exp_(), min_p.clamp(min=LEAST_WEIGHT)
        if any(one.temperature and (one.top_k > 0 or one.top_p < 1) for one in how):
            floor = floor.maximum(_floor(weights, top_k, top_p))
        drawn = _pick(weights.where(weights >= floor, 0), settings[:, 4:])
        return torch.where(temperature == 0, likeliest, drawn)


def _floor(weights: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """The least weight that both keep. Tokens that tie are kept or dropped together."""
    falling, width = weights.sort(descending=True).values, weights.shape[1]
    by_count = falling.gather(1, (torch.where(top_k > 0, top_k.clamp(max=width), width) - 1).long())
    last = _pick(falling.where(falling >= by_count, 0), top_p.double(), passes=False)
    return torch.where(top_p < 1, falling.gather(1, last), by_count)


def _pick(weights: Tensor, share: Tensor, passes: bool = True) -> Tensor:
    """Where each row's running total passes, or else reaches, a share of the whole."""
    count, width = weights.shape
    chunks = functional.pad(weights, (0, -width % CHUNK)).view(count, -1, CHUNK)
    chunk, left = _find(chunks.sum(2), share, passes, is_share=True)
    own = chunks.gather(1, chunk[..., None].expand(count, 1, CHUNK))[:, 0]
    return (chunk * CHUNK + _find(own, left, passes, is_share=False)[0]).clamp(max=width - 1)


def _find(weights: Tensor, goal: Tensor, passes: bool, is_share: bool) -> tuple[Tensor, Tensor]:
    """A place with some weight, however sums are rounded, and what is left of the goal there."""
    totals = weights.cumsum(1, dtype=torch.float64)
    goal = goal * totals[:, -1:] if is_share else goal
    places = torch.arange(weights.shape[1], device=weights.device)
    is_short = totals <= goal if passes else totals < goal
    last = places.where(weights > 0, 0).amax(1, keepdim=True)
    at = places.where(~is_short & (weights > 0), last).amin(1, keepdim=True)
    return at, goal - (totals - weights).gather(1, at)
