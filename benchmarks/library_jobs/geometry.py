"""Images with kornia, rotations with roma, and manifolds with geoopt."""

import geoopt
import kornia
import roma
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from library_jobs.training import Job, Training, descent


def smooth_images(count: int, side: int) -> Tensor:
    return F.interpolate(torch.rand(count, 3, 8, 8), (side, side), mode="bicubic").clamp(0.02, 0.98)


def denoising(dtype: torch.dtype) -> Training:
    clean = smooth_images(2, 96)
    noisy = (0.9 * clean + 0.1 * torch.rand_like(clean)).to(dtype)
    logits = (clean + 0.2 * torch.randn_like(clean)).to(dtype).requires_grad_()

    def loss() -> Tensor:
        image = logits.sigmoid()
        colour = kornia.losses.charbonnier_loss(*map(kornia.color.rgb_to_lab, (image, noisy)), reduction="mean")
        structure, edges = kornia.losses.ssim_loss(image, noisy, 7), kornia.filters.sobel(image).mean()
        total: Tensor = colour / 100 + structure + edges
        return total

    return descent(loss, [logits])


def homographies(dtype: torch.dtype) -> Training:
    """Learns to correct matches, through the solver that fits a homography to them."""
    points = 2 * torch.rand(64, 24, 2) - 1
    moved = kornia.geometry.transform_points(torch.eye(3) + 0.1 * torch.randn(64, 3, 3), points)
    matches = (moved + 0.05 * torch.randn_like(moved)).to(dtype).requires_grad_()
    points, moved = points.to(dtype), moved.to(dtype)

    def loss() -> Tensor:
        fitted = kornia.geometry.find_homography_dlt(points, matches, solver="svd")
        errors: Tensor = kornia.geometry.homography.symmetric_transfer_error(points, moved, fitted)
        return errors.log1p().mean()

    return descent(loss, [matches], 0.002)


def bundle_adjustment(dtype: torch.dtype) -> Training:
    def pixels(turns: Tensor, shifts: Tensor, points: Tensor) -> Tensor:
        poses = kornia.geometry.liegroup.Se3.exp(torch.cat([shifts, turns], -1)).matrix()
        seen = kornia.geometry.transform_points(poses, points.expand(len(poses), -1, -1))
        flat: Tensor = kornia.geometry.convert_points_from_homogeneous(seen)
        return flat

    scene = [0.2 * torch.randn(32, 3), torch.randn(32, 3) / 2, torch.rand(500, 3) + torch.tensor([0, 0, 6])]
    observed = pixels(*scene).detach().to(dtype)
    guess = [(x + 0.05 * torch.randn_like(x)).to(dtype).requires_grad_() for x in scene]
    return descent(lambda: kornia.losses.cauchy_loss(50 * pixels(*guess), 50 * observed, "mean"), guess, 0.002)


def rotation_regression(dtype: torch.dtype) -> Training:
    rotations = roma.random_rotmat(512)
    clouds = (torch.randn(8, 3) @ rotations.mT).flatten(1).to(dtype)
    network = nn.Sequential(nn.Linear(24, 64), nn.GELU(), nn.Linear(64, 9)).to(dtype)

    def loss() -> Tensor:
        predicted = roma.special_procrustes(network(clouds).view(-1, 3, 3))
        angles: Tensor = roma.rotmat_geodesic_distance(predicted, rotations.to(dtype))
        return angles.mean()

    return descent(loss, network.parameters(), 0.002)


def pose_graph(dtype: torch.dtype) -> Training:
    first = torch.randint(500, (4000,))
    second, true = (first + torch.randint(1, 500, (4000,))) % 500, torch.randn(500, 3)

    def relative(vectors: Tensor) -> Tensor:
        units = roma.rotvec_to_unitquat(vectors)
        turns: Tensor = roma.quat_product(roma.quat_conjugation(units[first]), units[second])
        return turns

    undone = roma.quat_conjugation(relative(true)).to(dtype)
    guess = (true + 0.2 * torch.randn_like(true)).to(dtype).requires_grad_()
    return descent(
        lambda: roma.unitquat_to_rotvec(roma.quat_product(undone, relative(guess))).norm(dim=-1).mean(), [guess]
    )


def tree_embedding(dtype: torch.dtype) -> Training:
    ball = geoopt.PoincareBall().to(dtype)
    points = geoopt.ManifoldParameter((0.1 * torch.randn(512, 10)).to(dtype), manifold=ball)
    nodes = torch.arange(1, 512)
    strangers = (nodes[:, None] + torch.randint(1, 512, (511, 10))) % 512
    candidates = torch.cat([(nodes[:, None] - 1) // 2, strangers], 1)  # a node's parent comes first

    def loss() -> Tensor:
        return F.cross_entropy(-ball.dist(points[nodes, None], points[candidates]), torch.zeros_like(nodes))

    return descent(loss, [points], method=geoopt.optim.RiemannianAdam)


def mean_covariances(dtype: torch.dtype) -> Training:
    manifold = geoopt.SymmetricPositiveDefinite()
    factors = torch.randn(16, 16, 6, 24).to(dtype)
    covariances = factors @ factors.mT / 24
    # Torch's slopes need distinct eigenvalues, so the start is not the identity.
    means = geoopt.ManifoldParameter(torch.diag(torch.linspace(0.5, 2, 6)).repeat(16, 1, 1, 1).to(dtype), manifold)
    return descent(lambda: manifold.dist(means, covariances).square().mean(), [means], 0.5, geoopt.optim.RiemannianSGD)


JOBS = [
    Job("kornia: denoising", denoising),
    Job("kornia: homographies", homographies),
    Job("kornia: bundle adjustment", bundle_adjustment),
    Job("roma: rotation regression", rotation_regression),
    Job("roma: a pose graph", pose_graph),
    Job("geoopt: a tree in the Poincare ball", tree_embedding),
    Job("geoopt: means of covariances", mean_covariances),
]
