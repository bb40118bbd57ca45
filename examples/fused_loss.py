"""The fused prototype loss in a plain PyTorch training loop, on synthetic clusters. Needs only torch and numpy."""

import torch
from torch import nn

import rckernels

CLASS_COUNT, INPUT_COUNT, FEATURE_COUNT = 10, 32, 64


def main() -> None:
    torch.manual_seed(0)
    labels = torch.randint(CLASS_COUNT, (6000,))
    points = torch.randn(CLASS_COUNT, INPUT_COUNT)[labels] + torch.randn(len(labels), INPUT_COUNT)
    train, test = torch.arange(len(labels)).split(5000)

    network = nn.Sequential(nn.Linear(INPUT_COUNT, 128), nn.ReLU(), nn.Linear(128, FEATURE_COUNT))
    head = rckernels.PrototypeHead(FEATURE_COUNT, CLASS_COUNT)
    optimizer = torch.optim.Adam([*network.parameters(), *head.parameters()], lr=3e-3)

    for epoch in range(1, 6):
        for batch in train[torch.randperm(len(train))].split(128):
            loss = head.compute_loss(network(points[batch]), labels[batch])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        with torch.no_grad():
            predictions = head(network(points[test])).argmax(1)
        accuracy = (predictions == labels[test]).float().mean().item()
        print(f"epoch {epoch}: loss {loss.item():.3f}, held-out accuracy {accuracy:.3f}")


if __name__ == "__main__":
    main()
