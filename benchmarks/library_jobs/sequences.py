"""A spiking network with snnTorch, and a state-space model with mambapy."""

import snntorch
import torch
import torch.nn.functional as F
from mambapy.mamba import Mamba, MambaConfig
from torch import Tensor, nn

from library_jobs.training import Job, Training, descent


def spikes(dtype: torch.dtype) -> Training:
    encoder, decoder, neurons = nn.Linear(256, 256), nn.Linear(256, 20), snntorch.Leaky(0.85, learn_beta=True)
    currents, labels = torch.rand(16, 96, 256), torch.randint(20, (96,))

    def loss() -> Tensor:
        potential, fired = neurons.init_leaky(), []
        for current in encoder(currents):
            spike, potential = neurons(current, potential)
            fired.append(spike)
        return F.cross_entropy(decoder(torch.stack(fired).mean(0)), labels)

    return descent(loss, nn.ModuleList([encoder, decoder, neurons]).parameters(), 0.001)


def selective_scan(dtype: torch.dtype) -> Training:
    model, series = Mamba(MambaConfig(d_model=48, n_layers=1)), torch.randn(6, 65, 48).cumsum(1) / 8
    return descent(lambda: F.mse_loss(model(series[:, :-1]), series[:, 1:]), model.parameters(), 0.001)


JOBS = [
    Job("snnTorch: a spiking classifier", spikes, has_truth=False),
    Job("mambapy: a state-space layer", selective_scan, has_truth=False),
]
