"""A pretrained language model to audit, on the text of Python's own reference manual.

te-conformance audit examples/language_model.py:smollm --report=audit
"""

from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def smollm(count=4, rows=4, length=128, skip=0):
    """Each row is the beginning of another topic."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(device)
    tokenize = AutoTokenizer.from_pretrained(MODEL)
    texts = dict.fromkeys(" ".join(topics[name].split())[:2000] for name in sorted(topics))
    passages = [ids[:length] for ids in tokenize(list(texts)).input_ids if len(ids) >= length]
    tokens = torch.tensor(passages[skip : skip + count * rows], device=device)
    return model, [tokens[i::count] for i in range(count)], next_token_loss


def next_token_loss(model, tokens):
    return model(tokens, labels=tokens, use_cache=False).loss
