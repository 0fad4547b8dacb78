"""Detection of identical and near-identical images, in about linear time."""

import hashlib

import cv2
import numpy as np

from plate_det2.images import ThermalImage, inpaint_dead_pixels

_THUMBNAIL_SIDE = 32
_NEIGHBOR_COUNT = 8
_PROJECTION_DIMENSIONS = 8
_BATCH_SIZE = 512
# Limits on the peak difference of two descriptors, in standard deviations of the image. The mean
# is unsuitable, because the frames of a fixed camera differ only where a fault appears.
_MAX_RETAKE_DIFFERENCE = 0.25
_MAX_COPY_DIFFERENCE = 0.015
# A difference whose peak exceeds this many of its standard deviations is not sensor noise.
_MAX_NOISE_PEAK_RATIO = 5
_MAX_BURST_SIZE = 12


def compute_descriptor(image: ThermalImage) -> np.ndarray:
    """Return a (D,) standardized thumbnail, robust to resizing, compression and brightness."""
    pixels = image.pixels if image.kind.is_8_bit else inpaint_dead_pixels(image.pixels)
    if pixels.ndim == 3:
        pixels = cv2.cvtColor(pixels, cv2.COLOR_BGR2GRAY)
    size = (_THUMBNAIL_SIDE, _THUMBNAIL_SIDE)
    thumbnail = cv2.resize(pixels.astype(np.float32), size, interpolation=cv2.INTER_AREA)
    thumbnail = cv2.GaussianBlur(thumbnail, (3, 3), 0)
    return ((thumbnail - thumbnail.mean()) / (thumbnail.std() or 1)).astype(np.float16).ravel()


def group_near_duplicates(descriptors: np.ndarray) -> np.ndarray:
    """Group images that are copies or retakes of each other.

    A small group of similar frames is a burst of retakes. A large group comes from a fixed camera,
    so it is subdivided with stricter criteria until only copies remain linked.

    Args:
        descriptors: (N, D) results of `compute_descriptor`.

    Returns:
        (N,) group ids.
    """
    image_count = len(descriptors)
    pairs, peaks, deviations = _find_candidate_pairs(descriptors)
    is_retake, is_copy = peaks <= _MAX_RETAKE_DIFFERENCE, peaks <= _MAX_COPY_DIFFERENCE
    is_noisy_copy = is_copy | is_retake & (peaks <= _MAX_NOISE_PEAK_RATIO * deviations)
    max_burst_size = min(_MAX_BURST_SIZE, max(2, image_count // 4))
    max_copy_count = max(4, image_count // 3)

    is_linked = is_retake
    for max_group_size, meets_criterion in (
        (max_burst_size, is_noisy_copy),
        (max_copy_count, is_copy),
        (max_copy_count, peaks == 0),
    ):
        group_ids = find_connected_components(image_count, pairs[is_linked])
        is_too_large = np.bincount(group_ids)[group_ids] > max_group_size
        is_linked = is_linked & (meets_criterion | ~is_too_large[pairs[:, 0]])
    return find_connected_components(image_count, pairs[is_linked])


def find_connected_components(node_count: int, edges: np.ndarray) -> np.ndarray:
    """Return the (node_count,) component ids of a graph with (M, 2) undirected `edges`."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    adjacency = coo_array((np.ones(len(edges)), tuple(edges.T)), shape=(node_count, node_count))
    return connected_components(adjacency, directed=False)[1]


def _compute_translation_bases(descriptors: np.ndarray) -> np.ndarray:
    """Return (N, D, 2) orthonormal bases of the changes that a small translation causes."""
    gradients = np.gradient(descriptors.reshape(-1, _THUMBNAIL_SIDE, _THUMBNAIL_SIDE), axis=(1, 2))
    return np.linalg.qr(np.stack(gradients, axis=-1).reshape(-1, _THUMBNAIL_SIDE**2, 2))[0]


def _find_candidate_pairs(descriptors: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Pair each image with its nearest neighbors in a random projection.

    Returns:
        (M, 2) image indices, and the (M,) peak and (M,) standard deviation of their differences.
    """
    from scipy.spatial import KDTree

    # Identical descriptors are paired first, because a k-d tree is slow with many equal points.
    _, unique_indices, inverse = np.unique(
        [hashlib.sha256(row).hexdigest() for row in descriptors],
        return_index=True,
        return_inverse=True,
    )
    pairs = [np.column_stack([np.arange(len(descriptors)), unique_indices[inverse]])]
    statistics = [np.zeros((2, len(descriptors)))]
    unique_indices = np.sort(unique_indices)
    batches = np.array_split(unique_indices, len(unique_indices) // _BATCH_SIZE + 1)

    projection_shape = (_THUMBNAIL_SIDE**2, _PROJECTION_DIMENSIONS)
    projection = np.random.default_rng(0).standard_normal(projection_shape, np.float32)
    points = [descriptors[batch].astype(np.float32) @ projection for batch in batches]
    tree = KDTree(np.concatenate(points))
    ranks = list(range(1, min(_NEIGHBOR_COUNT + 1, len(unique_indices)) + 1))
    for batch, batch_points in zip(batches, points, strict=True):
        queries = descriptors[batch].astype(np.float32)
        bases = _compute_translation_bases(queries)
        for neighbors in unique_indices[tree.query(batch_points, ranks, eps=0.5)[1]].T:
            pairs.append(np.column_stack([batch, neighbors]))
            difference = queries - descriptors[neighbors]
            difference -= (bases @ (bases.swapaxes(1, 2) @ difference[..., None]))[..., 0]
            statistics.append(np.array([np.abs(difference).max(axis=1), difference.std(axis=1)]))
    peaks, deviations = np.hstack(statistics)
    return np.concatenate(pairs), peaks, deviations
