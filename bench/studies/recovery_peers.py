"""The methods that `recovery.py` compares with: four heads on our features, a fine-tuned network, and Tent."""

import copy

import torch
from torch import nn
from torch.nn import functional

from rcmodel.data import compute_balanced_weights, to_float

RIDGES = 0.1, 0.5, 2.5
RANPAC_WIDTH = 10_000  # as in McDonnell et al., 2023
BATCH_SIZE = 32


def score_class_means(features, labels, queries):
    means = torch.stack([features[labels == index].mean(0) for index in labels.unique()])
    yield -torch.cdist(queries, means).square()


def score_ridge(features, labels, queries):
    """Class-balanced, in the dual form, once for each of `RIDGES`."""
    weights = compute_balanced_weights(labels).to(features) * len(labels) / len(labels.unique())
    gram, products = features @ features.T + 1, queries @ features.T + 1
    for ridge in RIDGES:
        factor = torch.linalg.cholesky(gram + torch.diag(ridge / weights))
        yield products @ torch.cholesky_solve(functional.one_hot(labels).to(features), factor)


def score_ranpac(features, labels, queries):
    projection = torch.randn(features.shape[1], RANPAC_WIDTH, generator=torch.Generator().manual_seed(0)).to(features)
    projected = [
        ((rows - features.mean(0)) @ projection).relu() * (2 / RANPAC_WIDTH) ** 0.5 for rows in (features, queries)
    ]
    return score_ridge(projected[0], labels, projected[1])


def score_softmax(features, labels, queries):
    from sklearn.linear_model import LogisticRegression

    for penalty in (1 / 3, 0.01):
        head = LogisticRegression(alpha=penalty, class_weight="balanced", max_iter=200, tol=1e-3)
        head.fit(features.cpu().numpy(), labels.cpu().numpy())
        yield torch.from_numpy(head.decision_function(queries.cpu().numpy())).to(queries)


# Each yields the scores [len(queries), classes] of each of its settings.
HEADS = {"class means": score_class_means, "ridge": score_ridge, "RanPAC": score_ranpac, "softmax head": score_softmax}


def fine_tune_baseline(baseline, pixels, labels, step_count, learning_rate):
    """Return a copy of a softmax network with one more class, trained on class-balanced batches of `pixels`."""
    network, old = copy.deepcopy(baseline).train(), baseline.head
    network.head = nn.Linear(old.in_features, old.out_features + 1, device=old.weight.device)
    with torch.no_grad():
        network.head.weight.copy_(functional.pad(old.weight, (0, 0, 0, 1)))
        network.head.bias.copy_(functional.pad(old.bias, (0, 1)))
    groups = [{"params": network.encoder.parameters()}, {"params": network.head.parameters()}]
    optimizer = torch.optim.AdamW(groups)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, [learning_rate, 10 * learning_rate], step_count)
    for rows in torch.multinomial(compute_balanced_weights(labels), step_count * BATCH_SIZE, True).split(BATCH_SIZE):
        images = to_float(pixels[rows].to(old.weight.device))
        images = images.flip([dimension for dimension in (2, 3) if torch.rand(()) < 0.5])
        functional.cross_entropy(network(images), labels[rows].to(images.device)).backward()
        optimizer.step(), schedule.step(), optimizer.zero_grad()
    return network.eval()


def run_tent(model, pixels, learning_rate):
    """Return the classes that Tent (Wang et al., 2021) predicts for a stream, each before it learns from its batch."""
    model, predictions = copy.deepcopy(model).requires_grad_(False), []
    norms = [layer.requires_grad_() for layer in model.encoder.modules() if isinstance(layer, nn.LayerNorm)]
    optimizer = torch.optim.Adam([parameter for layer in norms for parameter in layer.parameters()], learning_rate)
    for batch in pixels.split(BATCH_SIZE // 2):
        for chunk in batch.split(4):  # accumulated, to bound the memory
            logits = model.calibrator.slope * model(to_float(chunk.to(model.device)))
            torch.distributions.Categorical(logits=logits).entropy().sum().backward()
            predictions.append(logits.argmax(1).cpu())
        optimizer.step(), optimizer.zero_grad()
    return torch.cat(predictions)
