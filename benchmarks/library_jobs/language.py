"""A small Llama from transformers. Its norms, its rotary angles and its loss are always in float32."""

from functools import partial

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from library_jobs.training import Job, Training, descent


def llama(dtype: torch.dtype, is_compiled: bool) -> Training:
    sizes = {"vocab_size": 2048, "hidden_size": 128, "intermediate_size": 352, "num_hidden_layers": 2}
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2, use_cache=False))
    tokens = torch.randint(2048, (4, 64))
    forward = torch.compile(model, fullgraph=True) if is_compiled else model
    return descent(lambda: forward(tokens, labels=tokens).loss, model.parameters(), 0.001, torch.optim.AdamW)


JOBS = [
    Job("transformers: Llama", partial(llama, is_compiled=False), has_truth=False),
    Job("transformers: Llama, compiled", partial(llama, is_compiled=True), has_truth=False),
]
