"""Selection of the images that are most worth labeling."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from rcmodel.data import Images
from rcmodel.data.label_tables import write_label_table
from rcmodel.data.stream_duplicates import DEFAULT_RADIUS, compute_distances, compute_signatures
from rcmodel.errors import InputError, check_count
from rcmodel.inference import Predictor
from rcmodel.inference.model_inputs import read_batches
from rcmodel.io.files import PathLike, check_writable
from rcmodel.model import Classifier
from rcmodel.progress import progress
from rcmodel.runtime.samples import UnlabeledSample, create_unlabeled_samples
from rcmodel.training.query_selection import MAX_CLUSTERED_COUNT, cluster_images, limit_clusters, rank_images


def select_queries(model: Classifier, candidates: Sequence[UnlabeledSample], count: int) -> list[UnlabeledSample]:
    """Return the `count` most informative images, with their clusters. Near-duplicates of a selected one come last."""
    if not (unique := list({sample.id: sample for sample in candidates}.values())):
        return []
    scores = torch.tensor([(sample.familiarity, sample.margin) for sample in unique])
    rows, vectors = rank_images(model.familiarity, [sample.features for sample in unique], scores, count)
    signatures = compute_signatures(unique[row].pixels for row in rows[:MAX_CLUSTERED_COUNT])
    is_duplicate = compute_distances(signatures[:0], signatures).amin(1) < DEFAULT_RADIUS
    ranked, clusters = [unique[row] for row in rows], cluster_images(model.familiarity, vectors)
    rejected: dict[int, list[str | int]] = {cluster: [] for cluster in clusters}
    for sample, cluster in zip(ranked, clusters, strict=True):
        rejected[cluster] += [sample.id] * (not sample.is_accepted)
    order = limit_clusters(clusters, is_duplicate.tolist(), count)
    return [replace(ranked[i], cluster=clusters[i], similar_ids=tuple(rejected[clusters[i]])) for i in order]


def write_queries(model: Classifier, images: Images, table: PathLike, count: int = 100) -> tuple[int, dict[str, str]]:
    """Write the files most worth labeling to a CSV for `adapt`. Return their count and the unreadable files."""
    check_count("count", count)
    if Path(table).exists():
        raise InputError(f"{table} exists, and may hold labels; pass another path, or delete it")
    check_writable(table)
    predictor, unreadable, candidates = Predictor(model), dict[str, str](), list[UnlabeledSample]()
    with progress("Reading", unit=" images") as bar:
        for batch in read_batches(images, model):
            if None in batch.paths:
                raise InputError("images must be files; for images in memory, use Runtime.queries")
            unreadable |= batch.report_errors()
            if paths := [str(path) for path, error in zip(batch.paths, batch.errors, strict=True) if error is None]:
                judgement = predictor.judge(batch.pixels)
                candidates += create_unlabeled_samples(paths, batch.pixels, model.classes, judgement)
            if len(candidates) > 8 * count + 1024:  # bounds the memory
                candidates = select_queries(model, candidates, 4 * count + 256)
            bar.update(len(batch.paths))
    queries = select_queries(model, candidates, count)
    write_label_table(table, [(str(query.id), query.nearest, query.membership, query.cluster) for query in queries])
    return len(queries), unreadable
