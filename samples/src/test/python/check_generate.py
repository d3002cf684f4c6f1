#!/usr/bin/env python3
"""Compares the model of `generate` with transformers', on random weights.

logits: those of small checkpoints, for a prompt and for decoded tokens, against fp64.
speed: greedy decoding of one sequence at Llama-3-8B's shape in bf16. It needs 20 GB on a GPU.

It needs PyTorch, transformers, and the samples' jar and test classes. It ends with status 1 if a
check fails.
"""

import argparse
import copy
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy
import torch
from transformers import AutoConfig, AutoModelForCausalLM

TARGET = Path(__file__).resolve().parent.joinpath("../../../target").resolve()
TYPES = {"BF16": torch.bfloat16, "FP32": torch.float32}

PROMPT, DECODED = 300, 40
SMALL = {
    "vocab_size": 1003,
    "hidden_size": 1280,
    "intermediate_size": 1000,
    "num_hidden_layers": 3,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {"head_dim": 128},
    "qwen3": {"head_dim": 64, "attention_bias": True, "tie_word_embeddings": True},
    "mistral": {"head_dim": 96, "sliding_window": 50},
}

PROMPTS, STEPS = (128, 4096), 64
LLAMA_3_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}
FLOOR = 0.7


def probe(options: argparse.Namespace, *arguments: object) -> bytes:
    main = "org.flashattn.samples.examples.generate.Probe"
    command = [options.java, "-cp", options.class_path, main, options.device, *arguments]
    return subprocess.check_output([str(word) for word in command])


def small_model(family: str) -> torch.nn.Module:
    """Its weights are exact in bf16, and its gains and biases are random too."""
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(family, **SMALL, **FAMILIES[family])
    )
    for weights in model.parameters():
        if weights.dim() == 1:
            weights.add_(0.3 * torch.randn_like(weights))
        weights.copy_(weights.bfloat16())
    return model.eval()


def logits_of(model: torch.nn.Module, tokens: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Converts only the weights, and leaves the rotary frequencies in fp32, as loading does."""
    converted = copy.deepcopy(model)
    for weights in converted.parameters():
        weights.data = weights.data.to(dtype)
    return converted(tokens[None]).logits[0].double().cpu()


def check_logits(options: argparse.Namespace, folder: Path) -> bool:
    """Allows three times the error that transformers has in the same type."""
    tokens = torch.randint(SMALL["vocab_size"], (PROMPT + DECODED,))
    models = {family: small_model(family) for family in FAMILIES}
    for family, model in models.items():
        model.save_pretrained(folder / family)
    types = ["FP32"] if options.device == "cpu" else list(TYPES)
    passed = True
    with ThreadPoolExecutor() as pool:
        outputs = {
            (family, name): pool.submit(
                probe, options, name, folder / family, "logits", PROMPT, *tokens.tolist()
            )
            for family in FAMILIES
            for name in types
        }
        for (family, name), output in outputs.items():
            exact = logits_of(models[family], tokens, torch.float64)
            theirs = logits_of(models[family], tokens, TYPES[name])
            ours = torch.tensor(
                numpy.frombuffer(output.result(), ">f4").astype(float), device="cpu"
            )
            for part, rows in (("prompt", slice(PROMPT)), ("decoded", slice(PROMPT, None))):
                error, own = (
                    ((it.view_as(exact) - exact)[rows].norm() / exact[rows].norm()).item()
                    for it in (ours, theirs)
                )
                print(f"{family}, {name}, {part}: error {error:.2e}, and transformers' {own:.2e}")
                passed &= error <= 3 * own
    return passed


def fastest(work: Callable[[], object], rounds: int) -> float:
    times = []
    for _ in range(rounds):
        torch.cuda.synchronize()
        start = time.perf_counter()
        work()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return min(times)


def time_transformers(model: torch.nn.Module, prompt: int) -> tuple[float, float]:
    """The seconds for the prompt, and for a step."""
    tokens = torch.randint(model.config.vocab_size, (1, prompt))

    def seconds(new: int) -> float:
        settings = {"min_new_tokens": new, "max_new_tokens": new, "do_sample": False}
        return fastest(lambda: model.generate(tokens, **settings), 2)

    reading = seconds(1)
    return reading, (seconds(1 + STEPS // 2) - reading) / (STEPS // 2)


def check_speed(options: argparse.Namespace, folder: Path) -> bool:
    config = AutoConfig.for_model("llama", **LLAMA_3_8B)
    config.save_pretrained(folder)
    lines = probe(options, "BF16", folder, "speed", STEPS, *PROMPTS).splitlines()
    memory = torch.rand(1 << 31)
    rate = memory.nbytes / fastest(memory.sum, 10)
    del memory
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    # A step reads only one row of the embedding.
    read = sum(it.nbytes for it in model.parameters()) - model.model.embed_tokens.weight.nbytes
    print(f"{torch.cuda.get_device_name()} sums {rate / 1e12:.2f} TB/s")
    print(f"At that rate, a step's {read / 1e9:.1f} GB of weights take {1e3 * read / rate:.2f} ms")

    def report(name: str, prompt: int, reading: float, step: float) -> float:
        share: float = read / rate / step
        print(
            f"{name} reads {prompt} tokens in {1e3 * reading:.0f} ms, and then takes "
            f"{1e3 * step:.2f} ms a token: {share:.2f} of that rate"
        )
        return share

    shares = [
        report("generate", prompt, *map(float, line.split()))
        for prompt, line in zip(PROMPTS, lines, strict=True)
    ]
    for prompt in PROMPTS:
        report("transformers", prompt, *time_transformers(model, prompt))
    return shares[0] >= FLOOR


def main() -> int:
    checks = {"logits": check_logits, "speed": check_speed}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="+", choices=checks)
    parser.add_argument("--device", default="cuda:0", help="or cpu, for logits")
    parser.add_argument("--java", default="java")
    parser.add_argument(
        "--class-path", default=f"{TARGET}/flashattn-samples.jar:{TARGET}/test-classes"
    )
    options = parser.parse_args()
    torch.manual_seed(1)
    torch.set_grad_enabled(False)
    passed = True
    for name in options.checks:
        with tempfile.TemporaryDirectory() as folder, torch.device(options.device):
            passed &= checks[name](options, Path(folder))
    print("Passed" if passed else "FAILED")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
