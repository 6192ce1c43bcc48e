"""measure_models.py FILE: rewrites each row's figures from the model that `transformers` builds from its config.

FILE is src/size/model/measured.jsonl. The models are built on the meta device, so they take no memory.
"""

import copy
import json
import sys
from collections import Counter
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

TOKENS = 3


def tensors(held):
    if isinstance(held, dict):
        held = list(held.values())
    return [tensor for tensor in (held if isinstance(held, list) else [held]) if tensor is not None]


def measure(keys):
    keys = copy.deepcopy(keys)
    builder = AutoModelForImageTextToText if "vision_config" in keys else AutoModelForCausalLM
    config = AutoConfig.for_model(keys.pop("model_type"), **keys)
    with torch.device("meta"), torch.no_grad():
        model = builder.from_config(config, experts_implementation="batched_mm").eval()
        text_model = getattr(model.base_model, "language_model", model)
        output = text_model(input_ids=torch.zeros(1, TOKENS, dtype=torch.long), use_cache=True)
    per_token, state = Counter(), 0
    for layer in (getattr(output, "past_key_values", None) or output.cache_params).layers:
        for tensor in tensors([getattr(layer, name, None) for name in ("keys", "values")]):
            per_token[getattr(layer, "sliding_window", None) or 0] += tensor.numel() // TOKENS
        for tensor in tensors(getattr(layer, "compressed_states", None)):
            per_token[0] += tensor.numel() // TOKENS
        state += sum(tensor.numel() for tensor in tensors(getattr(layer, "recurrent_states", None)))
        # The servers drop the oldest column of a convolution, which is never read again.
        state += sum(tensor[..., 1:].numel() for tensor in tensors(getattr(layer, "conv_states", None)))
    return {
        "parameters": sum(tensor.numel() for tensor in model.parameters()),
        "per_token": per_token.pop(0, 0),
        "per_token_in_window": per_token,
        "state": state,
    }


if __name__ == "__main__":
    path = Path(sys.argv[1])
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    rows = [{"name": row["name"], **measure(row["config"]), "config": row["config"]} for row in rows]
    path.write_text("".join(json.dumps(row, separators=(",", ":")) + "\n" for row in rows))
