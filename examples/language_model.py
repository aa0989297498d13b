"""Pretrained language models to audit, on the text of Python's own reference manual.

te-conformance audit examples/language_model.py:smollm --report=audit
"""

from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def smollm(**sizes):
    return pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", **sizes)


def pretrained(name, count=16, rows=8, length=128, skip=0):
    """The manual is cut into rows, which are shuffled. `skip` leaves out the first batches."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
    paragraphs = (text for topic in sorted(topics) for text in topics[topic].split("\n\n"))
    unique = dict.fromkeys(" ".join(text.split()) for text in paragraphs)  # Topics overlap.
    tokens = AutoTokenizer.from_pretrained(name)("\n".join(unique), verbose=False).input_ids
    passages = torch.tensor(tokens).unfold(0, length, length)
    order = torch.randperm(len(passages), generator=torch.Generator().manual_seed(0))
    return model, passages[order].to(device).split(rows)[skip : skip + count], next_token_loss


def next_token_loss(model, tokens):
    return model(tokens, labels=tokens, use_cache=False).loss
