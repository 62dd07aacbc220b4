"""Graphs as texts, each with the same function in stock torch."""

import random
from dataclasses import dataclass

import torch

# Each keeps numbers of a moderate size moderate. The key is an operation of a graph, with {} for its arguments.
OPERATIONS = {
    "add 0 {} {} 1": torch.add,
    "sub 0 {} {} 1": torch.sub,
    "sub 0 {} {} 0.5": lambda x, y: x - 0.5 * y,
    "mul 0 {} {}": torch.mul,
    "mul 0 0.75 {}": lambda x: 0.75 * x,
    "div 0 {} 3": lambda x: x / 3,
    "neg 0 {}": torch.neg,
    "tanh 0 {}": torch.tanh,
    "_tanh_from_output 0 {}": torch.tanh,
    "sigmoid 0 {}": torch.sigmoid,
    "sin 0 {}": torch.sin,
    "softplus 0 {} 2": lambda x: torch.logaddexp(2 * x, x * 0) / 2,
    "hypot 0 {} 0.5": lambda x: (x * x + 0.25).sqrt(),
    "_maximum 0 {} {}": torch.maximum,
    "_minimum 0 {} {}": torch.minimum,
    "detach {}": torch.Tensor.detach,
}

LSTM_CELL = (
    "v1 ttttt; sigmoid 0 $0; sigmoid 0 $1; tanh 0 $2; sigmoid 0 $3; mul 0 $6 $4; mul 0 $5 $7; add 0 $9 $10 1; "
    "tanh 0 $11; mul 0 $8 $12; return $13 $11"
)


def lstm_cell(i, f, g, o, c):
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    return [o.sigmoid() * c.tanh(), c]


def run(text, *inputs):
    tensors, numbers = [x for x in inputs if torch.is_tensor(x)], [x for x in inputs if not torch.is_tensor(x)]
    return torch.ops.gradops._graph(tensors, numbers, text)


@dataclass
class RandomGraph:
    """Its first input has the whole shape, and the others broadcast to that, or are numbers."""

    seed: int
    inputs: int = 4
    operations: int = 14
    outputs: int = 3
    shape: tuple = (3, 5, 37)

    def __post_init__(self):
        draw, rank = random.Random(self.seed), len(self.shape)
        self.shapes = [self.shape]
        for _ in range(self.inputs - 1):
            sizes = tuple(draw.choice([size, size, 1]) for size in self.shape)[draw.choice([0, 0, 1, rank]) :]
            self.shapes.append(None if draw.random() < 0.15 else sizes)
        self.steps = []
        for count in range(self.inputs, self.inputs + self.operations):
            # Among many products, some would overflow.
            text = "sin 0 {}" if count % 4 == 0 else draw.choice(list(OPERATIONS))
            near = [draw.choice([count - 1, draw.randrange(count)]), draw.randrange(count)]
            self.steps.append((text, near[: text.count("{}")]))
        total = self.inputs + self.operations
        nodes = [total - 1, *(draw.randrange(total) for _ in range(self.outputs - 1))]
        masks = [draw.choice([0, 0, draw.randrange(1 << rank)]) for _ in nodes]
        self.returned = [
            (node, mask, mask & draw.randrange(1 << rank)) for node, mask in zip(nodes, masks, strict=True)
        ]

    @property
    def text(self):
        kinds = "".join("n" if shape is None else "t" for shape in self.shapes)
        steps = [text.format(*(f"${k}" for k in arguments)) for text, arguments in self.steps]
        outputs = [f"${node}:sum={summed}:drop={dropped}" for node, summed, dropped in self.returned]
        return "; ".join([f"v1 {kinds}", *steps, "return " + " ".join(outputs)])

    def tensors(self, dtype=torch.float64, device="cpu"):
        return [torch.randn(shape, dtype=dtype, device=device) for shape in self.shapes if shape is not None]

    def with_numbers(self, tensors):
        tensors = iter(tensors)
        return [0.25 + k / 8 if shape is None else next(tensors) for k, shape in enumerate(self.shapes)]

    def __call__(self, *tensors):
        return run(self.text, *self.with_numbers(tensors))

    def in_torch(self, *tensors):
        values = [x if torch.is_tensor(x) else tensors[0].new_tensor(x) for x in self.with_numbers(tensors)]
        for text, arguments in self.steps:
            values.append(OPERATIONS[text](*(values[k] for k in arguments)))
        results = []
        for node, summed, dropped in self.returned:
            y, dims = values[node].expand(self.shape), range(-len(self.shape), 0)
            y = y.sum([d for d in dims if summed >> (-1 - d) & 1], keepdim=True) if summed else y
            results.append(y.squeeze([d for d in dims if dropped >> (-1 - d) & 1]))
        return results
