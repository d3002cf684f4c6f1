"""Fills in templates.json with what transformers renders, or with null where it fails.

To add a case, add its template as a key with any value, and run this. Needs transformers and
Jinja2. The conversation, the tokens and the time are those of ChatTemplateTest.
"""

import json
from datetime import datetime
from pathlib import Path
from unittest.mock import patch

from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

FILE = Path(__file__).with_name("templates.json")
MESSAGES = [{"role": "user", "content": " Größe 🌈 {{ 1 + 1 }} & {% x %}\r\n"}]
TOKENIZER = PreTrainedTokenizerFast(
    tokenizer_object=Tokenizer(models.BPE()), bos_token="<s>", eos_token="</s>"
)


def render(template: str) -> str | None:
    try:
        with patch("transformers.utils.chat_template_utils.datetime") as clock:
            clock.now.return_value = datetime(2025, 9, 3, 15, 4, 5)
            text = TOKENIZER.apply_chat_template(
                MESSAGES, chat_template=template, add_generation_prompt=True, tokenize=False
            )
        return str(text)
    except Exception:
        return None


if __name__ == "__main__":
    groups = json.loads(FILE.read_text(encoding="utf-8"))
    results = {name: {case: render(case) for case in cases} for name, cases in groups.items()}
    FILE.write_text(json.dumps(results, indent=2) + "\n", encoding="utf-8")
