"""The photograph recipe, offline: a small transformer with random weights, on noise textures with small defects."""

import copy
import json

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.spatial.distance import cdist
from sklearn.metrics import roc_auc_score

import rcmodel
from rcmodel.inference import Predictor
from rcmodel.model.kernel_embedding import GAMMA, KernelEmbedding
from rcmodel.model.patch_encoder import PHOTOGRAPH_BACKBONE, PatchEncoder
from rcmodel.model.patch_pooling import PatchPooling
from rcmodel.training import TrainSettings, recipe_selection
from rcmodel.training.frozen.resolution import choose_frozen_sizes
from rcmodel.training.training_data import open_source

SIDE = 64
FROZEN = {"recipe": "frozen", "backbone": "test_vit", "pretrained": False, "size": SIDE, "device": "cpu"}
DEFECT_COLOURS = {"good": None, "red": (255, 30, 30), "green": (30, 255, 30), "blue": (30, 30, 255)}


def create_images(counts, seed):
    """Return uint8 images, their class names, and the (x, y) of each defect's centre."""
    generator, names = torch.Generator().manual_seed(seed), [name for name in counts for _ in range(counts[name])]
    images = torch.randint(80, 120, (len(names), 1, SIDE, SIDE), generator=generator).repeat(1, 3, 1, 1).byte()
    centres = 16 * torch.randint(SIDE // 16, (len(names), 2), generator=generator) + 8
    for image, name, (x, y) in zip(images, names, centres.tolist(), strict=True):
        if DEFECT_COLOURS[name]:
            image[:, y - 4 : y + 4, x - 4 : x + 4] = torch.tensor(DEFECT_COLOURS[name])[:, None, None]
    return images, names, centres


TRAINING = create_images({"good": 80, "red": 20, "green": 20}, 0)[:2]
TEST_IMAGES, TEST_NAMES, TEST_CENTRES = create_images({"good": 120, "red": 15, "green": 15}, 1)


@pytest.fixture(scope="module", autouse=True)
def shorten_head_training():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("rcmodel.training.frozen.head_fitting.STEP_COUNT", 25)
        yield


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("frozen") / "m.safetensors"
    rcmodel.train(TRAINING, path, **FROZEN)
    assert sorted(file.name for file in path.parent.iterdir()) == ["m.replay.safetensors", "m.safetensors"]
    return path


@pytest.fixture
def model(model_path):
    return rcmodel.load(model_path)


def test_small_defects_are_classified_and_figures_hold_on_new_images(model):
    evaluation = rcmodel.evaluate(model, (TEST_IMAGES, TEST_NAMES))
    assert min(evaluation.recall.values()) > 0.9 and evaluation.rejected < 2 * model.rejection
    assert model.expected.method == "cross-fitted" and model.expected.accuracy.count == len(TRAINING[1])
    assert model.expected.accuracy.low <= evaluation.accuracy <= model.expected.accuracy.high
    assert not any(parameter.requires_grad for parameter in model.encoder.parameters())


def test_untaught_defect_is_unfamiliar(model):
    predictions = rcmodel.predict(model, create_images({"blue": 20}, 2)[0])
    assert sum(prediction.reason == "unfamiliar" for prediction in predictions) >= 18


def test_good_only_model_rejects_defects(tmp_path):
    expected = rcmodel.train(create_images({"good": 80}, 0)[:2], tmp_path / "m", **FROZEN).expected
    assert expected.accuracy.value == pytest.approx(0.95, abs=0.02) and expected.answered_wrong is None
    predictions = rcmodel.predict(rcmodel.load(tmp_path / "m"), TEST_IMAGES)
    is_good = np.array(TEST_NAMES) == "good"
    assert roc_auc_score(is_good, [prediction.confidence for prediction in predictions]) > 0.99
    reasons = np.array([prediction.reason for prediction in predictions])
    assert set(reasons[~is_good]) == {"unfamiliar"} and np.mean(reasons[is_good] == "unfamiliar") < 0.1
    assert {prediction.probability for prediction in predictions} == {None}
    adapted = rcmodel.adapt(rcmodel.load(tmp_path / "m"), create_images({"red": 24}, 2)[:2]).model
    assert min(rcmodel.evaluate(adapted, (TEST_IMAGES[100:135], TEST_NAMES[100:135])).answered_recall.values()) > 0.6


def test_heatmap_peak_is_in_upright_original_pixels(cli, model_path, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # stored rotated by 90 degrees
    for directory, row in (("a/x", -1), ("b/x", -20)):
        (tmp_path / directory).mkdir(parents=True)
        upright = Image.fromarray(TEST_IMAGES[row].permute(1, 2, 0).numpy()).resize((2 * SIDE, 5 * SIDE), 0)
        upright.transpose(Image.Transpose.ROTATE_90).save(tmp_path / directory / "same.png", exif=exif)
    outcome = cli("predict", model_path, tmp_path / "a", tmp_path / "b", "--heatmaps", tmp_path / "maps", "--json")
    rows = [json.loads(line) for line in outcome.out.splitlines()]
    peaks = torch.tensor([row["peak"] for row in rows]) / torch.tensor([2, 5])
    assert (peaks - TEST_CENTRES[[-1, -20]]).abs().max() <= 8
    assert [Image.open(row["heatmap"]).size for row in rows] == [(2 * SIDE, 5 * SIDE)] * 2
    assert len(list((tmp_path / "maps").iterdir())) == 2
    assert "inside the input" in cli("predict", model_path, tmp_path, "--heatmaps", tmp_path / "maps").err


def test_heatmap_of_fine_tuned_model_is_on_defect(tmp_path):
    data = create_images({"red": 24, "green": 24}, 0)[:2]
    model = rcmodel.train(data, backbone="tiny", size=32, epochs=6, flips=False, colour=False, device="cpu")
    peaks = torch.tensor([prediction.peak for prediction in rcmodel.predict(model, TEST_IMAGES[120:], tmp_path)])
    assert ((peaks - TEST_CENTRES[120:]).abs().amax(1) <= 12).float().mean() > 0.8


def test_inference_paths_agree(model):
    model.set_rejection(0.3)
    model.calibrator.threshold.fill_(model.held_out.log_odds.median())
    images = TEST_IMAGES[100:]
    predictor, predictions = Predictor(model, precision="fp32"), rcmodel.predict(model, images, precision="fp32")
    judgement = predictor.judge(images)
    assert {prediction.reason for prediction in predictions} == {None, "ambiguous", "unfamiliar"}
    logits, acceptance = model.forward_with_acceptance(images / 255)
    torch.testing.assert_close(logits, judgement.logits)
    assert torch.equal(acceptance.gather(1, judgement.nearest)[:, 0] >= 0, judgement.level == 0)
    torch.testing.assert_close(predictor.explain(images)[0], judgement)
    torch.testing.assert_close(Predictor(model).explain(images)[0], Predictor(model).judge(images))
    model.encoder.int8_margins = None
    served = rcmodel.Runtime(model).predict(images)
    assert [(row.label, row.reason) for row in served] == [(row.label, row.reason) for row in predictions]


def test_bfloat16_training_and_inference_keep_predictions(monkeypatch, tmp_path):
    model = rcmodel.train(TRAINING, precision="bf16", **FROZEN)
    expected = rcmodel.predict(model, TEST_IMAGES[100:])
    assert [row.nearest for row in expected] == TEST_NAMES[100:]
    monkeypatch.setattr("rcmodel.inference.predictor.FAST_COPY_MIN_PIXELS", 0)
    monkeypatch.setattr("rcmodel.inference.predictor.choose_fast_dtype", lambda device: torch.bfloat16)
    predictions = rcmodel.predict(model, TEST_IMAGES[100:], heatmaps=tmp_path)
    assert [row.label for row in predictions] == [row.label for row in expected] and predictions[0].peak
    assert [row.confidence for row in predictions] != [row.confidence for row in expected]


def test_stored_replay_features_match_encoder(model):
    expected = Predictor(model).compute_features([model.replay.diagnostic.pixels])
    # The stored ones were scored without their own fold's centroids, so they differ a little.
    similarity = torch.cosine_similarity(model.get_replay_features()[1], expected)
    assert len(similarity) == len(model.replay.diagnostic.labels) > 0 and similarity.min() > 0.9


def test_pgd_misleads_model_and_guard_restores_it(model):
    images, labels = TEST_IMAGES[-8:] / 255, model.hierarchy.indices(TEST_NAMES[-8:])
    assert rcmodel.attacks.pgd(model, images, labels, epsilon=0.3, aim_accepted=False, seed=0).accuracy < 0.5
    expected, guard = model(images), rcmodel.WeightGuard(model)
    model.encoder.embedding.landmarks.view(torch.int32)[0, -1] ^= 1 << 30
    model.encoder.pooling.block_weights.view(torch.int32)[0] ^= 1 << 30
    assert not torch.equal(model(images), expected)
    assert guard.repair().intact and torch.equal(model(images), expected)


def test_adapt_learns_new_class_without_changing_encoder(model):
    encoder_state = copy.deepcopy(model.encoder.state_dict())
    adapted = rcmodel.adapt(model, create_images({"blue": 24}, 2)[:2]).model
    torch.testing.assert_close(adapted.encoder.state_dict(), encoder_state, rtol=0, atol=0)
    evaluation = rcmodel.evaluate(adapted, create_images({"good": 15, "red": 15, "blue": 15}, 3)[:2])
    assert min(evaluation.answered_recall.values()) > 0.6 and evaluation.accuracy > 0.9


def test_onnx_graph_matches_predictions_on_raw_sensor_values(model, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model.set_rejection(0.3)
    model.pixel_format = rcmodel.data.PixelFormat((0, 4095))
    rcmodel.export(model, tmp_path / "m.onnx", probability=True)
    raw_images = (TEST_IMAGES[100:].int() * 16).to(torch.uint16)
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    _, label, _, confidence, probability = session.run(None, {"images": raw_images.float().numpy()})
    predictions = rcmodel.predict(model, raw_images, precision="fp32")
    assert [[*model.classes, None][index] for index in label] == [prediction.label for prediction in predictions]
    assert confidence.tolist() == pytest.approx([prediction.confidence for prediction in predictions], abs=2e-3)
    assert probability.tolist() == pytest.approx([prediction.probability for prediction in predictions], abs=2e-3)


def test_interrupted_run_extracts_each_image_once_and_gives_same_model(model, tmp_path, monkeypatch):
    extract_tokens, image_counts = PatchEncoder.extract_tokens, []

    def count_and_interrupt(encoder, images):
        image_counts.append(len(images) if len(image_counts) != 1 else 0)
        if len(image_counts) == 2:
            raise KeyboardInterrupt
        return extract_tokens(encoder, images)

    monkeypatch.setattr(PatchEncoder, "extract_tokens", count_and_interrupt)
    monkeypatch.setattr("rcmodel.training.frozen.recipe.measure_int8_margins", lambda *_: model.encoder.int8_margins)
    with pytest.raises(KeyboardInterrupt):
        rcmodel.train(TRAINING, tmp_path / "m", **FROZEN)
    resumed = rcmodel.train(TRAINING, tmp_path / "m", **FROZEN)
    assert sum(image_counts) == len(TRAINING[1])
    torch.testing.assert_close(resumed.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_validation_images_bound_error_and_reveal_wrong_label():
    images, names, _ = create_images({"good": 50, "red": 25, "green": 25}, 4)
    names[-1] = "RED"
    model = rcmodel.train(TRAINING, validation=(images, names), max_error=0.1, **FROZEN)
    assert (model.expected.method, model.expected.accuracy.count, model.max_error) == ("validation", 100, 0.1)
    assert [suspect[:3] for suspect in model.expected.suspect_labels] == [("image 99", "red", "green")]
    assert model.expected.confusions[0] == ("red", "green", 1)
    model.set_rejection(0)
    assert model.max_error is None
    with pytest.raises(rcmodel.InputError, match="also training images"):
        rcmodel.train(TRAINING, validation=TRAINING, **FROZEN)


@pytest.mark.parametrize("counts", [{"good": 1}, {"good": 1, "red": 1}, {"good": 4, "red": 1}])
def test_very_few_images_give_finite_model(counts):
    images, names, _ = create_images(counts, 0)
    predictions = rcmodel.predict(rcmodel.train((images, names), **FROZEN), images)
    assert [prediction.nearest for prediction in predictions] == names
    assert "damaged" not in {prediction.reason for prediction in predictions}


def test_patch_anomaly_matches_brute_force_distance():
    generator, pooling = torch.Generator().manual_seed(0), PatchPooling(2, 6)
    part_indices = pooling.fit_(torch.randn(3, 2, 40, 6, generator=generator).unbind(), generator)
    tokens = torch.randn(1, 2, 10, 6, generator=generator)
    expected = sum(
        weight.item() * cdist(patches[1:], centroids[part_indices != 1], "sqeuclidean").min(1)
        for weight, patches, centroids in zip(pooling.block_weights, tokens[0], pooling.centroids, strict=True)
    )
    np.testing.assert_allclose(pooling(tokens, (part_indices == 1)[None])[1][0], expected, rtol=1e-4)


def test_embedding_inner_products_match_gaussian_kernel():
    descriptors, embedding = torch.randn(30, 41, generator=torch.Generator().manual_seed(0)), KernelEmbedding(41)
    embedding.fit_(descriptors[:20], 0.5)
    features = embedding(descriptors)[:, : embedding.component_count]
    weighted = (descriptors - embedding.center) * embedding.scale * embedding.weights
    expected = np.exp(-GAMMA * cdist(weighted, weighted[:20], "sqeuclidean"))
    np.testing.assert_allclose(features @ features[:20].T, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("size", "image_count", "expected"),
    [
        ((1250, 500), 70, ((714, 280), (714, 280))),
        ((240, 320), 2096, ((224, 294), (224, 294))),
        ((120, 120), 500, ((120, 120), (224, 224))),
    ],
)
def test_frozen_size_keeps_aspect_ratio_within_patch_limits(size, image_count, expected):
    assert choose_frozen_sizes([size], image_count, 14, torch.device("cpu"), TrainSettings()) == expected


@pytest.mark.parametrize(
    ("side", "labels", "settings", "is_frozen"),
    [
        (128, "ab", {}, True),
        (32, "aa", {}, True),
        (32, "ab", {}, False),
        (128, "ab", {"epochs": 3}, False),
        (128, "ab", {"adversarial": 0.01}, False),
        (128, "ab", {"recipe": "fine-tune"}, False),
    ],
)
def test_recipe_follows_data_and_settings(monkeypatch, side, labels, settings, is_frozen):
    for name in ("open_backbone", "open_sized_backbone"):
        monkeypatch.setattr(recipe_selection, name, lambda backbone, *_: backbone)
    settings = TrainSettings(**settings)
    source = open_source((torch.rand(2, 3, side, side), list(labels)), None, settings)
    recipe = recipe_selection.choose_recipe(source, None, True, None, settings)
    assert (recipe.frozen_sizes is not None) == (recipe.backbone == PHOTOGRAPH_BACKBONE) == is_frozen


@pytest.mark.gpu
def test_gpu_training_loads_on_cpu_and_writes_heatmaps(tmp_path):
    trained = rcmodel.train(TRAINING, tmp_path / "m", max_error=0.1, **FROZEN | {"device": "cuda"})
    for model in (trained, rcmodel.load(tmp_path / "m")):
        assert rcmodel.evaluate(model, (TEST_IMAGES, TEST_NAMES)).accuracy > 0.95
        peaks = torch.tensor([row.peak for row in rcmodel.predict(model, TEST_IMAGES[120:], tmp_path / "maps")])
        assert ((peaks - TEST_CENTRES[120:]).abs().amax(1) <= 8).float().mean() > 0.9


def test_hardening_keeps_tokens_closer_under_attack():
    settings = FROZEN | {"size": 32, "flips": False, "colour": False, "replay": False}
    images, epsilon = TEST_IMAGES[-16:] / 255, 8 / 255
    plain = rcmodel.train(TRAINING, **settings)
    hardened = rcmodel.train(TRAINING, adversarial=epsilon, epochs=2, **settings)

    def measure_distortion(encoder):
        """Return the change of the tokens under PGD, relative to the differences between clean images."""
        clean = encoder.extract_tokens(images)

        def compute_distance(points):
            return (encoder.extract_tokens(points) - clean).square().mean()

        attacked = rcmodel.attacks.perturb(compute_distance, images, epsilon, 5, torch.Generator().manual_seed(0))
        return float(compute_distance(attacked) / clean.var(0).mean())

    assert measure_distortion(hardened.encoder) < 0.5 * measure_distortion(plain.encoder)
    assert hardened.adversarial == epsilon and not any(p.requires_grad for p in hardened.encoder.parameters())
