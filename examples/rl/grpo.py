"""Teach SmolLM2 to answer sums rightly and briefly, by GRPO: Sublet samples, and PEFT trains.

    pip install peft openai
    python examples/rl/grpo.py

It needs a login (`make run` makes one), and takes about a minute on two CPU cores. Each step
deploys the adapter, samples from that very version, and learns from the better answers of a group.
"""

import argparse
import random
import re
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import torch
from openai import OpenAI
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from sublet_client import Client

BACKBONE = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS, GROUP, MAX_TOKENS = 3, 8, 12  # in a step, answers to each, and tokens in one
LEARNING_RATE, CLIP = 6e-4, 0.2
# The trainer scores the model's own distribution, so nothing may reshape the one that is sampled.
UNSHAPED = {"temperature": 1, "top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1}


class Group(NamedTuple):
    prompt: list[int]
    answers: list[list[int]]  # as they were sampled: their texts may tokenise to other ids
    logprobs: list[list[float]]
    rewards: list[float]


class Step(NamedTuple):
    model: str
    reward: float
    gap_nats: float  # the widest between the server's log-probability and the trainer's


def reward(text, tokens, total):
    """One point if the last number is right, and up to one for being brief."""
    is_right = re.findall(r"\d+", text)[-1:] == [str(total)]
    return is_right + 1 - tokens / MAX_TOKENS


def sample(openai, model, seed):
    a, b = random.Random(seed).choices(range(1, 5), k=2)
    reply = openai.chat.completions.create(
        model=model,
        messages=[
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": f"What is {a} + {b}?"},
        ],
        n=GROUP,
        max_tokens=MAX_TOKENS,
        seed=seed,
        logprobs=True,
        extra_body=UNSHAPED | {"return_token_ids": True},
    )
    return Group(
        reply.prompt_token_ids,
        [choice.token_ids for choice in reply.choices],
        [[entry.logprob for entry in choice.logprobs.content] for choice in reply.choices],
        [reward(one.message.content, len(one.token_ids), a + b) for one in reply.choices],
    )


def padded(rows):
    return torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), batch_first=True)


def loss_and_gap(policy, group):
    answers, sampled = padded(group.answers), padded(group.logprobs)
    is_token = padded([[True] * len(answer) for answer in group.answers])
    # Padding comes last, where no real token attends to it.
    tokens = torch.hstack([torch.tensor([group.prompt] * GROUP), answers[:, :-1]])
    logits = policy(tokens, logits_to_keep=answers.shape[1]).logits
    drift = logits.log_softmax(-1).gather(-1, answers[..., None])[..., 0] - sampled

    rewards = torch.tensor(group.rewards)[:, None]
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
    ratio = drift.exp()
    gain = torch.minimum(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)
    loss = -((gain * is_token).sum(1) / is_token.sum(1)).mean()
    return loss, drift[is_token].abs().max().item()


def train(client, name, steps, backbone=BACKBONE) -> Iterator[Step]:
    torch.manual_seed(0)
    config = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    model = AutoModelForCausalLM.from_pretrained(backbone, dtype=torch.float32)
    policy = get_peft_model(model, config)
    optimizer = torch.optim.Adam([p for p in policy.parameters() if p.requires_grad], LEARNING_RATE)
    openai = OpenAI(base_url=client.base_url, api_key=client.key)
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(QUESTIONS) as pool, openai:
        for step in range(steps):
            policy.save_pretrained(folder, save_embedding_layers=False)
            # An adapter that has learned nothing yet deploys only by force.
            version = client.deploy(folder, name, promote=False, force=True, keep_versions=3)
            seeds = range(step * QUESTIONS, (step + 1) * QUESTIONS)
            groups = list(pool.map(partial(sample, openai, version.model), seeds))
            gaps = []
            for group in groups:
                loss, gap = loss_and_gap(policy, group)
                (loss / QUESTIONS).backward()
                gaps.append(gap)
            optimizer.step()
            optimizer.zero_grad()
            mean = sum(sum(group.rewards) for group in groups) / (QUESTIONS * GROUP)
            yield Step(version.model, mean, max(gaps))
    client.promote(name, version.version)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--name", default="sums", help="of the function")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--backbone", default=BACKBONE, help="a hub id or a folder")
    args = parser.parse_args()

    with Client() as client:
        for step in train(client, args.name, args.steps, args.backbone):
            gap = f"log-probabilities within {step.gap_nats:.4f} nats"
            print(f"{step.model}: reward {step.reward:.2f}, {gap}", flush=True)
        usage = client.usage(model=args.name)
    print(f"\n{usage.output_tokens:,} sampled tokens cost ${usage.cost}.")
    print(f'Try it with: sublet chat {args.name} --system "Be brief." "What is 2 + 3?"')


if __name__ == "__main__":
    main()
