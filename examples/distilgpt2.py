"""Fine-tune the pretrained distilgpt2, stock and under gradops.patch(), and compare the losses and the time a step.

It needs `pip install ".[gpt2]"`, 4 GB of memory, and the model from the Hugging Face hub.
"""

import argparse
import contextlib
import statistics
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from loss_plot import save_loss_plot
from torch import Tensor
from tqdm import trange
from transformers import AutoModelForCausalLM, AutoTokenizer

import gradops

BATCH, LENGTH = 2, 128


class Run:
    def __init__(self, model: str, scope: contextlib.AbstractContextManager[Any]) -> None:
        self.model: Any = AutoModelForCausalLM.from_pretrained(model)
        self.model.train()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=5e-5)
        self.scope = scope
        self.losses: list[float] = []
        self.seconds: list[float] = []

    def step(self, tokens: Tensor) -> None:
        torch.manual_seed(len(self.losses))  # both runs drop the same units
        start = time.perf_counter()
        with self.scope:
            loss = self.model(tokens, labels=tokens).loss
            loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        self.seconds.append(time.perf_counter() - start)
        self.losses.append(loss.item())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20, help="training steps")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
    parser.add_argument("--text", type=Path, help="the text to learn; by default, a page of Python's manual")
    parser.add_argument("--plot", type=Path, default=Path("distilgpt2.png"), help="where to save the loss curves")
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    if options.text and not options.text.is_file():
        parser.error(f"there is no file {options.text}")
    text = options.text.read_text(errors="replace") if options.text else topics["with"]
    tokenizer: Any = AutoTokenizer.from_pretrained(options.model)
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    if len(tokens) < LENGTH:
        parser.error(f"the text has only {len(tokens)} tokens, and a window takes {LENGTH}")
    windows = tokens.unfold(0, LENGTH, 1)
    picks = torch.randint(len(windows), (options.steps, BATCH), generator=torch.Generator().manual_seed(0))

    stock, patched = Run(options.model, contextlib.nullcontext()), Run(options.model, gradops.patch())
    with trange(options.steps, desc="fine-tuning") as progress:
        for step in progress:
            for run in (patched, stock) if step % 2 else (stock, patched):  # so that noise hits both alike
                run.step(windows[picks[step]])
            progress.set_postfix(stock=f"{stock.losses[-1]:.4f}", patched=f"{patched.losses[-1]:.4f}")

    gap = max(abs(a - b) for a, b in zip(stock.losses, patched.losses, strict=True))
    print(f"largest difference between the losses: {gap:.1e}")
    for name, theirs, ours in [
        ("best", min(stock.seconds), min(patched.seconds)),
        ("median", statistics.median(stock.seconds), statistics.median(patched.seconds)),
    ]:
        print(f"{name} step: stock {theirs:.3f} s, patched {ours:.3f} s, ratio {ours / theirs:.3f}")
    save_loss_plot(options.plot, "Fine-tuning distilgpt2", stock.losses, patched.losses)


if __name__ == "__main__":
    main()
