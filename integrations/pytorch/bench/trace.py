#!/usr/bin/env python3
"""Traces MiniLM and GPT-2 into a folder, for Traced.java. Needs PyTorch 2.10 and transformers 5.

Each takes token ids and a padding mask, and gives its last hidden states.
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModel

MODELS = {"minilm": "sentence-transformers/all-MiniLM-L6-v2", "gpt2": "openai-community/gpt2"}


class HiddenStates(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, name: str) -> None:
        super().__init__()
        self.model = AutoModel.from_pretrained(name, attn_implementation="sdpa")

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=ids, attention_mask=mask, use_cache=False).last_hidden_state


def trace(name: str, file: Path) -> None:
    model = HiddenStates(name).eval().requires_grad_(False)
    ids = torch.ones(2, 16, dtype=torch.long)
    torch.jit.trace(model, (ids, ids.tril(12))).save(file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    for short, name in MODELS.items():
        trace(name, folder / f"{short}.pt")


if __name__ == "__main__":
    main()
