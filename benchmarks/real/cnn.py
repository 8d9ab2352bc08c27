"""A CNN with dropout on Fashion-MNIST, with each image augmented as it is loaded."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset

from benchmarks.real import transforms
from benchmarks.real.job import Job, Tuning, amount

SAMPLES, EPOCHS, BATCH_SIZE, HELD_OUT = 5120, 2, 64, 1000
TUNING = Tuning(num_workers=0, spare_cores=0, channels_last=True)


class FashionMNIST(Dataset):
    def __init__(self, images, labels, augment):
        self.images, self.labels, self.augment = images, labels, augment

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        image = Image.fromarray(self.images[index])
        if self.augment:
            image = transforms.random_crop(image, 28, padding=2)
            image = transforms.random_flip(image)
            image = transforms.random_rotation(image, 10)
        pixels = transforms.normalize(transforms.to_tensor(image), [0.286], [0.353])
        return pixels, int(self.labels[index])


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(1, 32, 3),
            nn.ReLU(),
            nn.Conv2d(32, 64, 3),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Dropout(0.25),
        )
        self.classifier = nn.Sequential(
            nn.Linear(64 * 12 * 12, 128), nn.ReLU(), nn.Dropout(0.5), nn.Linear(128, 10)
        )

    def forward(self, images):
        return self.classifier(self.features(images).flatten(1))


def make(folder: Path, scale: float, fused: bool | None = None) -> Job:
    with np.load(folder / "fashion-mnist.npz") as file:
        images, labels = file["train_images"], file["train_labels"]
        held_out = file["test_images"][:HELD_OUT], file["test_labels"][:HELD_OUT]
    samples, epochs = amount(SAMPLES, EPOCHS, scale, len(labels), BATCH_SIZE)
    train = FashionMNIST(images[:samples], labels[:samples], augment=True)
    model = Net()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3, fused=fused)
    return Job(
        model=model,
        train=DataLoader(train, BATCH_SIZE, shuffle=True),
        validation=DataLoader(FashionMNIST(*held_out, augment=False), BATCH_SIZE),
        optimizer=optimizer,
        scheduler=torch.optim.lr_scheduler.StepLR(optimizer, step_size=1, gamma=0.7),
        interval="epoch",
        loss=nn.CrossEntropyLoss(),
        epochs=epochs,
        metric="accuracy",
    )
