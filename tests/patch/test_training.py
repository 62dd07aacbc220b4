"""Small real models train under patch() to the quality that they reach in stock torch."""

import pytest
import torch
import torch.nn.functional as F
from helpers import ran_on_gradops
from patching import STOCK
from torch import distributions, nn

import gradops


def test_a_small_transformer_converges_as_in_stock_torch():
    """It learns to count on from any token. Until rounding errors have grown, the two runs are the same."""

    def losses(scope):
        torch.manual_seed(0)
        layer = nn.TransformerEncoderLayer(32, 2, 64, dropout=0, activation=F.mish, batch_first=True)
        model = nn.Sequential(nn.Embedding(16, 32), nn.TransformerEncoder(layer, 2, None, False), nn.Linear(32, 16))
        optimizer, history = torch.optim.AdamW(model.parameters(), 3e-3), []
        with scope:
            for _ in range(60):
                tokens = torch.randint(16, (8, 8))
                loss = F.cross_entropy(model(tokens).mT, (tokens + 1) % 16)
                assert ran_on_gradops(loss) == (scope is not STOCK)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                history.append(loss.item())
        return history

    patched = losses(gradops.patch())
    assert patched[-1] < 0.05 * patched[0]
    assert patched == pytest.approx(losses(STOCK), rel=1e-3)


def classifier():
    """Some labels are wrong, so a sigmoid saturates on the wrong side of BCELoss."""
    x = torch.randn(2048, 16)
    truth = (x @ torch.randn(16) > 0).float()
    labels = torch.where(torch.rand(2048) < 0.005, 1 - truth, truth)
    model = nn.Sequential(nn.Linear(16, 48), nn.LeakyReLU(), nn.Linear(48, 1), nn.Sigmoid(), nn.Flatten(0))

    def loss():
        batch = torch.randint(2048, (96,))
        return F.binary_cross_entropy(model(x[batch]).float(), labels[batch])

    return torch.optim.SGD(model.parameters(), 0.1, 0.9), 400, loss, lambda: ((model(x) > 0.5) != truth).float().mean()


def autoencoder():
    x = (torch.randn(256, 2) @ torch.randn(2, 12)).tanh()
    encode = nn.Sequential(nn.Linear(12, 32), nn.SiLU(inplace=True), nn.Linear(32, 4))
    decode = nn.Sequential(nn.Linear(2, 32), nn.GELU(), nn.Linear(32, 12), nn.Tanh())

    def loss():
        mean, raw = encode(x).float().chunk(2, 1)
        posterior = distributions.Normal(mean, F.softplus(raw))
        divergence = distributions.kl_divergence(posterior, distributions.Normal(0, 1))
        return (decode(posterior.rsample()) - x).square().mean() + 0.01 * divergence.mean()

    return torch.optim.Adam([*encode.parameters(), *decode.parameters()], 0.01), 150, loss, loss


def recurrent():
    x = torch.randn(6, 64, 1)
    cell, head = nn.GRUCell(1, 16), nn.Linear(16, 1)

    def loss():
        state = None
        for step in x:
            state = cell(step, state)
        return (head(state) - x[-3]).abs().mean()

    return torch.optim.Adam([*cell.parameters(), *head.parameters()], 0.02), 240, loss, loss


def contrastive():
    images = torch.randn(32, 3, 6, 6).contiguous(memory_format=torch.channels_last)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Mish(inplace=True), nn.Flatten(), nn.Linear(128, 8))

    def loss():
        first, second = (F.normalize(model(images + 0.3 * torch.randn_like(images))) for _ in range(2))
        scores = 10 * first @ second.T
        return (scores.logsumexp(1) - scores.diagonal()).float().mean()

    return torch.optim.Adam(model.parameters(), 0.01), 80, loss, loss


@pytest.mark.parametrize("task", [classifier, autoencoder, recurrent, contrastive])
@pytest.mark.parametrize("autocast", [False, True], ids=["float32", "bfloat16"])
def test_a_model_reaches_the_quality_of_stock_torch(task, autocast):
    def first_and_last_error(scope):
        torch.manual_seed(0)
        optimizer, steps, loss, error = task()
        # At the full rate any step may overshoot, in stock torch too.
        schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [steps - 20])
        with scope:
            first = error().item()
            for _ in range(steps):
                with torch.autocast("cpu", torch.bfloat16, autocast):
                    value = loss()
                optimizer.zero_grad()
                value.backward()
                optimizer.step()
                schedule.step()
            assert ran_on_gradops(value) == (scope is not STOCK)
            return first, error().item()

    (first, stock), (_, patched) = first_and_last_error(STOCK), first_and_last_error(gradops.patch())
    assert stock < 0.2 * first
    assert patched < stock + 0.03 * first
