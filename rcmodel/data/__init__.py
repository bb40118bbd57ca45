"""Images, their labels and the hierarchy of classes."""

from rcmodel.data.class_names import find_name, fold_name
from rcmodel.data.duplicates import find_duplicate_groups
from rcmodel.data.hierarchy import DIRECTORY_HIERARCHY, Hierarchy, HierarchyLike
from rcmodel.data.images import ImageLike, Size, read_image, resize, to_float, to_pixels
from rcmodel.data.loading import DecodedBatch, load_batches
from rcmodel.data.pixel_format import PixelFormat
from rcmodel.data.replay import LabeledImages, Replay
from rcmodel.data.sampling import compute_balanced_weights, group_by_class, sample_balanced_epoch, sample_round_robin
from rcmodel.data.sources import Data, Images, Samples, list_images, open_samples
from rcmodel.data.split import split_held_out
from rcmodel.data.store import ImageStore
from rcmodel.data.value_range import fit_pixel_format

__all__ = [
    "DIRECTORY_HIERARCHY",
    "Data",
    "DecodedBatch",
    "Hierarchy",
    "HierarchyLike",
    "ImageLike",
    "ImageStore",
    "Images",
    "LabeledImages",
    "PixelFormat",
    "Replay",
    "Samples",
    "Size",
    "compute_balanced_weights",
    "find_duplicate_groups",
    "find_name",
    "fit_pixel_format",
    "fold_name",
    "group_by_class",
    "list_images",
    "load_batches",
    "open_samples",
    "read_image",
    "resize",
    "sample_balanced_epoch",
    "sample_round_robin",
    "split_held_out",
    "to_float",
    "to_pixels",
]
