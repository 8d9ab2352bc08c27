"""Train a Wasserstein GAN, with a gradient penalty and spectral norm, on a ring of 8 Gaussians."""

import argparse
import math

import torch
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm

from examples.demo import positive
from paralleltrain import ParallelWrapper, StepResult, TrainingMode

CRITIC_STEPS, BATCH_SIZE, NOISE, WIDTH, SPREAD = 3, 128, 8, 96, 0.05
ANGLES = torch.arange(8) * math.pi / 4
MODES = 2 * torch.stack([ANGLES.cos(), ANGLES.sin()], 1)


def make_gan() -> nn.ModuleDict:
    def network(inputs: int, outputs: int, wrap=lambda layer: layer) -> nn.Module:
        hidden = [each for _ in range(2) for each in (wrap(nn.Linear(WIDTH, WIDTH)), nn.ReLU())]
        return nn.Sequential(
            nn.Linear(inputs, WIDTH), nn.ReLU(), *hidden, nn.Linear(WIDTH, outputs)
        )

    return nn.ModuleDict({"generator": network(NOISE, 2), "critic": network(2, 1, spectral_norm)})


def make_optimizers(gan: nn.ModuleDict) -> dict[str, torch.optim.Optimizer]:
    return {name: torch.optim.Adam(gan[name].parameters(), 1e-3, (0.5, 0.9)) for name in gan}


def ring():
    """Endless batches, in which each row has a real point for every critic step."""
    count = CRITIC_STEPS * BATCH_SIZE
    while True:
        points = MODES[torch.randint(len(MODES), (count,))] + SPREAD * torch.randn(count, 2)
        yield torch.stack(points.chunk(CRITIC_STEPS), 1)


def generate(gan: nn.ModuleDict, count: int) -> torch.Tensor:
    return gan.generator(torch.randn(count, NOISE, device=gan.generator[0].weight.device))


def train_step(gan: nn.ModuleDict, batch: torch.Tensor, optimizers: dict) -> StepResult:
    for real in batch.unbind(1):
        with torch.no_grad():
            fake = generate(gan, len(real))
        between = real.lerp(fake, torch.rand_like(real[:, :1])).requires_grad_()
        (slope,) = torch.autograd.grad(gan.critic(between).sum(), between, create_graph=True)
        on_real, on_fake = gan.critic(torch.cat([real, fake])).chunk(2)
        distance = on_real.mean() - on_fake.mean()
        optimizers["critic"].zero_grad()
        (0.1 * (slope.norm(dim=1) - 1).square().mean() - distance).backward()
        optimizers["critic"].step()
    loss = -gan.critic(generate(gan, len(batch))).mean()
    optimizers["generator"].zero_grad()
    loss.backward()
    optimizers["generator"].step()
    return StepResult(loss, metrics={"distance": distance})


@torch.no_grad()
def modes_covered(gan: nn.ModuleDict) -> int:
    """Those that have 2% of the generated points within four standard deviations."""
    is_near = torch.cdist(generate(gan, 10_000), MODES) < 4 * SPREAD
    return int((is_near.float().mean(0) >= 0.02).sum())


def train(gan: nn.ModuleDict, mode: TrainingMode | str, workers: int, batches: int) -> None:
    builder = ParallelWrapper.Builder(gan).optimizer(make_optimizers).train_step(train_step)
    with builder.training_mode(mode).workers(workers).build() as wrapper:
        wrapper.fit(ring(), max_batches=batches)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.gan", description=__doc__)
    modes = ["synchronous", "averaging", "shared_gradients"]
    parser.add_argument("--mode", choices=modes, default="synchronous")
    parser.add_argument("--workers", type=positive, default=2)
    parser.add_argument("--batches", type=positive, default=3000)
    options = parser.parse_args(argv)
    torch.manual_seed(0)
    gan = make_gan()
    train(gan, options.mode, options.workers, options.batches)
    print(f"Modes covered: {modes_covered(gan)} of {len(MODES)}")


if __name__ == "__main__":
    main()
