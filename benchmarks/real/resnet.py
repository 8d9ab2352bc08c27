"""A small ResNet with batch norm on JPEG files in class folders, loaded by two processes."""

from pathlib import Path

import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset

from benchmarks.real import transforms
from benchmarks.real.job import Job, Tuning, amount

SAMPLES, EPOCHS, BATCH_SIZE, SIZE = 2048, 2, 64, 64
MEAN, DEVIATION = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
TUNING = Tuning(num_workers=0, spare_cores=0, channels_last=True)


class ImageFolder(Dataset):
    def __init__(self, files, augment):
        self.samples = [(str(file), int(file.parent.name)) for file in files]
        self.augment = augment

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        path, label = self.samples[index]
        with Image.open(path) as file:
            image = file.convert("RGB")
        if self.augment:
            image = transforms.random_flip(transforms.random_resized_crop(image, SIZE, 0.5))
        else:
            image = transforms.resize(image, SIZE)
        return transforms.normalize(transforms.to_tensor(image), MEAN, DEVIATION), label


def convolution(inputs, outputs, size, stride):
    layer = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


class Block(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.first = convolution(inputs, outputs, 3, stride)
        self.second = convolution(outputs, outputs, 3, 1)
        self.shortcut = nn.Identity() if stride == 1 else convolution(inputs, outputs, 1, stride)

    def forward(self, x):
        return torch.relu(self.second(torch.relu(self.first(x))) + self.shortcut(x))


class ResNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(convolution(3, 32, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        self.blocks = nn.Sequential(
            Block(32, 32, 1), Block(32, 64, 2), Block(64, 128, 2), Block(128, 256, 2)
        )
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(256, 10))

    def forward(self, images):
        return self.head(self.blocks(self.stem(images)))


def make(folder: Path, scale: float, fused: bool | None = None) -> Job:
    files, held_out = (
        sorted((folder / part).glob("*/*.jpg"), key=lambda file: file.name)
        for part in ("train", "test")
    )
    samples, epochs = amount(SAMPLES, EPOCHS, scale, len(files), BATCH_SIZE)
    train = DataLoader(ImageFolder(files[:samples], True), BATCH_SIZE, shuffle=True, num_workers=2)
    model = ResNet()
    optimizer = torch.optim.SGD(
        model.parameters(), lr=0.05, momentum=0.9, weight_decay=5e-4, fused=fused
    )
    return Job(
        model=model,
        train=train,
        validation=DataLoader(ImageFolder(held_out, False), BATCH_SIZE, num_workers=2),
        optimizer=optimizer,
        scheduler=torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * len(train)),
        interval="step",
        loss=nn.CrossEntropyLoss(),
        epochs=epochs,
        metric="accuracy",
    )
