#!/usr/bin/env python3
"""Checks and times a training step of transformers' Llama with and without flashattn.

The weights are random, and the batch is padded. It needs PyTorch, transformers, and
integrations/pytorch/target/python on PYTHONPATH. It ends with status 1 if a check fails.
"""

import argparse
import copy
import sys
import time

import flashtorch
import torch
from rounding import errors_of, within_rounding
from transformers import LlamaConfig, LlamaForCausalLM

LAYERS = 2
VOCABULARY = 1024
ROUNDS = 7

Batch = dict[str, torch.Tensor]


def new_model(heads: int, head_size: int) -> torch.nn.Module:
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=heads * head_size,
        intermediate_size=3 * heads * head_size,
        num_hidden_layers=LAYERS,
        num_attention_heads=heads,
        num_key_value_heads=heads // 4,
        use_cache=False,
        attn_implementation="sdpa",
    )
    return LlamaForCausalLM(config).train()


def new_batch(tokens: int, padded: bool, device: str) -> Batch:
    """With padding, one sequence has it on the left and the other on the right."""
    ids = torch.randint(VOCABULARY, (2, tokens), device=device)
    mask = torch.ones_like(ids)
    if padded:
        mask[0, : tokens // 5] = 0
        mask[1, -tokens // 3 :] = 0
    # A token has a label only if it and the one that predicts it are both real.
    labels = ids.masked_fill(mask * mask.roll(1, 1) == 0, -100)
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}


def step(model: torch.nn.Module, batch: Batch, autocast: bool) -> torch.Tensor:
    model.zero_grad()
    with torch.autocast(batch["labels"].device.type, torch.bfloat16, enabled=autocast):
        output = model(**batch)
    output.loss.backward()
    return output.logits.detach()


def results(model: torch.nn.Module, batch: Batch, autocast: bool) -> list[torch.Tensor]:
    logits = step(model, batch, autocast)[batch["attention_mask"] == 1]
    return [logits, torch.cat([weights.grad.flatten() for weights in model.parameters()])]


def check(model: torch.nn.Module, batch: Batch, autocast: bool) -> bool:
    cuda = batch["labels"].is_cuda
    exact = results(copy.deepcopy(model).double(), batch, autocast=False)
    own = results(model, batch, autocast)
    flashtorch.install(cuda=cuda)
    ours = results(model, batch, autocast)
    flashtorch.uninstall()
    print(f"  took {flashtorch.calls()} calls, and passed on {flashtorch.passed_on() or 'none'}")
    passed: bool = flashtorch.calls() == LAYERS
    for name, *tensors in zip(("logits", "gradients"), ours, own, exact, strict=True):
        errors = errors_of(*tensors)
        print(f"  error of the {name}: {errors[0]:.2e} with flashattn, {errors[1]:.2e} without")
        passed &= within_rounding(*errors)
    return passed


def time_steps(model: torch.nn.Module, batch: Batch, autocast: bool) -> None:
    cuda = batch["labels"].is_cuda
    times: dict[bool, list[float]] = {True: [], False: []}
    for installed in [True, False] * ROUNDS:
        if installed:
            flashtorch.install(cuda=cuda)
        start = time.perf_counter()
        step(model, batch, autocast)
        if cuda:
            torch.cuda.synchronize()
        times[installed].append(1e3 * (time.perf_counter() - start))
        flashtorch.uninstall()
    print(f"  step: {min(times[True]):.1f} ms with flashattn, {min(times[False]):.1f} without")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    device = parser.parse_args().device
    heads, head_size, checked, timed = (
        (32, 128, 1024, 8192) if device == "cuda" else (4, 64, 256, 2048)
    )
    print(f"PyTorch {torch.__version__} on {device}: {heads} heads of {head_size}")
    print(f"Checks take 2 x {checked} tokens, and timings 2 x {timed}")
    torch.manual_seed(1)
    with torch.device(device):
        model = new_model(heads, head_size)
    passed = True
    for autocast in (False, True):
        for padded in (True, False):
            print("bf16 autocast," if autocast else "fp32,", "padded" if padded else "not padded")
            passed &= check(model, new_batch(checked, padded, device), autocast)
            # A GPU trains in bf16, and many CPUs can only emulate that.
            if autocast == (device == "cuda"):
                time_steps(model, new_batch(timed, padded, device), autocast)
    print("Passed" if passed else "FAILED")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
