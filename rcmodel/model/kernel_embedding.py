"""From patch descriptors to features on which a linear layer is a Gaussian-kernel machine (Nyström's method)."""

import torch
from torch import Tensor, nn

GAMMA = 0.25  # the kernel is exp(-GAMMA * squared distance), where two random images are at a squared distance of 2
LOCAL_PART_WEIGHTS = 0.6, 0.3, 0.1  # of the pooled patches, their residuals and the anomaly score
VARIANCE_SHRINKAGE = 0.05  # of a part's mean variance, added to that of each of its dimensions
MAX_COMPONENT_COUNT = 1024
MIN_RELATIVE_EIGENVALUE = 1e-7  # smaller eigenvalues are float32 rounding error
# The components span only the training images. A random projection keeps what a later class differs in.
PROJECTION_SIZE, PROJECTION_NORM = 128, 0.4
ANOMALY_SCALE = 0.25  # keeps the last feature from dominating the norm


def compute_squared_norms(rows: Tensor) -> Tensor:
    return torch.linalg.vector_norm(rows, dim=1).square()


class KernelEmbedding(nn.Module):
    """The features are [kernel components, random projection, anomaly score]."""

    center: Tensor
    scale: Tensor  # standardises each dimension
    weights: Tensor  # of the standardised dimensions in the kernel
    local_weight: Tensor  # the local part's fraction of the squared distance
    landmarks: Tensor  # weighted descriptors of training images
    landmark_norms: Tensor  # squared; computing them in each call would read the landmarks twice
    components: Tensor
    projection: Tensor

    def __init__(self, descriptor_size: int) -> None:
        super().__init__()
        projection = torch.randn(descriptor_size, PROJECTION_SIZE, generator=torch.Generator().manual_seed(0))
        self.register_buffer("center", torch.zeros(descriptor_size))
        self.register_buffer("scale", torch.ones(descriptor_size))
        self.register_buffer("weights", torch.zeros(descriptor_size))
        self.register_buffer("local_weight", torch.tensor(0.0))
        self.register_buffer("landmarks", torch.zeros(1, descriptor_size))
        self.register_buffer("landmark_norms", torch.zeros(1))
        self.register_buffer("components", torch.zeros(1, 1))
        self.register_buffer("projection", projection * PROJECTION_NORM / (descriptor_size * PROJECTION_SIZE) ** 0.5)

    @property
    def component_count(self) -> int:
        return self.components.shape[1]

    @property
    def feature_count(self) -> int:
        return self.component_count + self.projection.shape[1] + 1

    def forward(self, descriptors: Tensor) -> Tensor:
        standardized = (descriptors - self.center) * self.scale
        components = self._compute_kernel(standardized * self.weights) @ self.components
        return torch.cat([components, standardized @ self.projection, ANOMALY_SCALE * descriptors[:, -1:]], 1)

    @torch.no_grad()
    def set_landmarks_(self, descriptors: Tensor, local_weight: float) -> Tensor:
        """Standardise by `descriptors`, make them the landmarks, and return their kernel matrix."""
        part_sizes = [descriptors.shape[1] // 4] * 4 + [1]
        part_weights = [(1 - local_weight) / 2] * 2 + [local_weight * weight for weight in LOCAL_PART_WEIGHTS]
        variances = descriptors.var(0, correction=0).split(part_sizes)
        self.center = descriptors.mean(0)
        self.scale = torch.cat([(part + VARIANCE_SHRINKAGE * part.mean() + 1e-6).rsqrt() for part in variances])
        self.weights = torch.cat(
            [
                descriptors.new_full((size,), (weight / size) ** 0.5)
                for size, weight in zip(part_sizes, part_weights, strict=True)
            ]
        )
        self.local_weight.fill_(local_weight)
        self.landmarks = (descriptors - self.center) * self.scale * self.weights
        self.landmark_norms = compute_squared_norms(self.landmarks)
        return self._compute_kernel(self.landmarks)

    @torch.no_grad()
    def fit_(self, descriptors: Tensor, local_weight: float) -> None:
        """Fit the components, whose inner products approximate the kernel, to the training `descriptors`."""
        eigenvalues, eigenvectors = torch.linalg.eigh(self.set_landmarks_(descriptors, local_weight))
        count = min(MAX_COMPONENT_COUNT, int((eigenvalues > MIN_RELATIVE_EIGENVALUE * eigenvalues[-1]).sum()))
        self.components = (eigenvectors[:, -count:] * eigenvalues[-count:].rsqrt()).contiguous()

    def _compute_kernel(self, weighted: Tensor) -> Tensor:
        norms = weighted.square().sum(1, keepdim=True) + self.landmark_norms
        return (-GAMMA * (norms - 2 * weighted @ self.landmarks.T)).exp()
