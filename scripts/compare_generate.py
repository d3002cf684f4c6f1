#!/usr/bin/env python3
"""Checks that `generate`, with an fp32 cache, picks the greedy tokens that transformers picks.

Needs torch, transformers and samples/target/flashattn-samples.jar.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

ROOT = Path(__file__).resolve().parent.parent
TOKENS = 64

# Each prompt, and whether it goes through the chat template.
PROMPTS = [
    ("Explain to a café owner how a rainbow 🌈 forms, step by step.", True),
    ("def fibonacci(n):\n", False),
    ("Summarise this licence in detail.\n\n" + (ROOT / "LICENSE").read_text()[:6000], True),
]


def generate(model: str, device: str, prompt: str, chat: bool) -> list[int]:
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file:
        file.write(prompt)
        file.flush()
        command = ["java", "-jar", str(ROOT / "samples/target/flashattn-samples.jar"), "generate"]
        command += ["--model", model, "--device", device, "--cache", "fp32", "--ids"]
        command += ["--max-tokens", str(TOKENS), "--prompt-file", file.name]
        command += [] if chat else ["--raw"]
        return [int(line) for line in subprocess.check_output(command).split()]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="best")
    options = parser.parse_args()
    # This class follows tokenizer.json. For SmolLM2, AutoTokenizer drops its splitting of digits.
    tokenizer = PreTrainedTokenizerFast.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    differences = 0
    for prompt, chat in PROMPTS:
        text = prompt
        if chat:
            messages = [{"role": "user", "content": prompt}]
            text = tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=False
            )
        inputs = tokenizer(text, add_special_tokens=not chat, return_tensors="pt")
        length = inputs.input_ids.shape[1]
        output = model.generate(
            **inputs, max_new_tokens=TOKENS, do_sample=False, repetition_penalty=1.0
        )
        expected = output[0, length:].tolist()
        actual = generate(options.model, options.device, prompt, chat)
        if actual == expected:
            print(f"Prompt of {length} tokens: the same {len(actual)} tokens")
        else:
            print(f"Prompt of {length} tokens: got {actual}; expected {expected}")
            differences += 1
    return 1 if differences else 0


if __name__ == "__main__":
    sys.exit(main())
