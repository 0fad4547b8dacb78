"""An infinite training loader that depends only on the seed, and can start at any iteration."""

import io
import itertools
import os
import pickle
import signal
import sys
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from detectron2.data.samplers import RepeatFactorTrainingSampler, TrainingSampler
from detectron2.utils import comm
from torch import Tensor

from plate_det2.data.collate import PackedBatch, PaddedBatch, collate_samples
from plate_det2.data.dataset_mapper import (
    DetectionDataset,
    MappedDataset,
    SampleKey,
    get_category_ids,
)
from plate_det2.errors import InputError

# When the model also runs on the CPU, a worker is worthwhile only with this many cores for each.
CORES_PER_CPU_WORKER = 8


def build_train_loader(
    samples: DetectionDataset | MappedDataset,
    *,
    total_batch_size: int,
    start_iter: int,
    seed: int,
    repeat_threshold: float,
    num_workers: int,
    device: torch.device,
    is_padded: bool,
    has_masks: bool = False,
    repeat_sqrt: bool = True,
    aspect_ratio_grouping: bool = False,
) -> Iterator[Any]:
    """Yield this process's part of each batch. An unreadable image raises `InputError` here.

    Args:
        samples: The training images.
        total_batch_size: The batch size over all processes.
        start_iter: The number of batches to skip.
        seed: Determines the order of the images and their augmentation.
        repeat_threshold: That of `RepeatFactorTrainingSampler`, or 0 for `TrainingSampler`.
        num_workers: The maximum number of worker processes.
        device: The model's device.
        is_padded: Yield a `PaddedBatch` on `device`, instead of a list of samples.
        has_masks: Whether a `PaddedBatch` needs masks.
        repeat_sqrt: See `build_train_sampler`.
        aspect_ratio_grouping: Batch wide images only with wide ones, which saves padding.
    """
    batch_size = total_batch_size // comm.get_world_size()
    labels, are_wide = zip(*samples.describe_images(), strict=True)
    sampler = _build_sampler(labels, repeat_threshold, repeat_sqrt, seed)
    indices = enumerate(
        _group_indices(sampler, are_wide, batch_size) if aspect_ratio_grouping else sampler
    )
    rank = comm.get_rank()
    keys = (
        SampleKey(int(index), (seed, rank, position))
        for position, index in itertools.islice(indices, start_iter * batch_size, None)
    )
    on_gpu, num_workers = device.type == "cuda", limit_worker_count(num_workers, device)
    # Forked workers share one copy of the cache. Elsewhere, each receives its own.
    uses_fork = num_workers > 0 and sys.platform == "linux"
    if uses_fork:
        samples.fill_cache()
    samples.cache_bytes //= max(num_workers, 1)
    loader = torch.utils.data.DataLoader(
        _ErrorReturningDataset(samples),
        batch_size=batch_size,
        sampler=keys,
        num_workers=num_workers,
        collate_fn=partial(_collate, is_padded, has_masks),
        pin_memory=on_gpu and is_padded,
        worker_init_fn=_ignore_sigint,
        multiprocessing_context="fork" if uses_fork else None,
        generator=torch.Generator(),
    )
    batches = map(_raise_input_error, loader)
    if not is_padded:
        return (pickle.loads(batch.numpy()) for batch in batches)
    return (
        _prefetch_to_gpu(batches, device) if on_gpu else (batch.unpack(device) for batch in batches)
    )


def _collate(
    is_padded: bool, has_masks: bool, samples: list[Any]
) -> PackedBatch | Tensor | InputError:
    if errors := [sample for sample in samples if isinstance(sample, InputError)]:
        return errors[0]
    return (
        PackedBatch.pack(collate_samples(samples, has_masks))
        if is_padded
        else _serialize_batch(samples)
    )


def _raise_input_error(batch: Any) -> Any:
    if isinstance(batch, InputError):
        raise batch
    return batch


def _prefetch_to_gpu(batches: Iterable[PackedBatch], device: torch.device) -> Iterator[PaddedBatch]:
    """Copy each batch on a second stream, while the step before it runs."""
    copy_stream, previous = torch.cuda.Stream(device), None
    for packed in batches:
        compute_stream = torch.cuda.current_stream(device)
        compute_stream.wait_stream(copy_stream)
        with torch.cuda.stream(copy_stream):
            batch = packed.unpack(device)
        batch.images.record_stream(compute_stream)  # all fields share this storage
        if previous is not None:
            yield previous
        previous = batch


def limit_worker_count(num_workers: int, device: torch.device) -> int:
    """Return how many of `num_workers` are worthwhile beside a model on `device`."""
    if device.type == "cuda":
        return num_workers
    return min(num_workers, (os.cpu_count() or 1) // CORES_PER_CPU_WORKER)


def build_train_sampler(
    dataset: Sequence[dict[str, Any]], repeat_threshold: float = 0.0, sqrt: bool = True
) -> Any:
    """Build a `RepeatFactorTrainingSampler` in which images without objects count as a class.

    Args:
        dataset: Dataset dicts.
        repeat_threshold: Images of a class that is in a smaller fraction of the images are
            repeated. 0 builds a `TrainingSampler`.
        sqrt: Repeat by the square root of the ratio of the two fractions.
    """
    return _build_sampler(list(map(get_category_ids, dataset)), repeat_threshold, sqrt, None)


def _build_sampler(
    labels: Sequence[Sequence[Any]], repeat_threshold: float, sqrt: bool, seed: int | None
) -> Any:
    if not repeat_threshold:
        return TrainingSampler(len(labels), seed=seed)
    # Detectron2 0.6 needs a class in every image, and always takes the square root.
    records = [
        {"annotations": [{"category_id": name} for name in names or [None]]} for names in labels
    ]
    factors = RepeatFactorTrainingSampler.repeat_factors_from_category_frequency(
        records, repeat_threshold
    )
    return RepeatFactorTrainingSampler(factors if sqrt else factors.square(), seed=seed)


def _group_indices(
    indices: Iterable[int], are_wide: Sequence[bool], batch_size: int
) -> Iterator[int]:
    """Reorder `indices` so that each run of `batch_size` has one orientation."""
    buckets: dict[bool, list[int]] = {False: [], True: []}
    for index in indices:
        (bucket := buckets[are_wide[index]]).append(index)
        if len(bucket) == batch_size:
            yield from bucket
            bucket.clear()


class _ErrorReturningDataset(torch.utils.data.Dataset):
    """Returns an `InputError`, since a worker would put a traceback into a raised one's message."""

    def __init__(self, samples: DetectionDataset | MappedDataset) -> None:
        self.samples = samples

    def __getitem__(self, key: SampleKey) -> dict[str, Any] | InputError:
        try:
            return self.samples[key]
        except InputError as error:
            return error


def _serialize_batch(batch: list[Any]) -> Tensor:
    """Pickle a batch into one tensor, since every tensor from a worker opens a connection."""
    pickler = pickle.Pickler(stream := io.BytesIO(), protocol=5)
    pickler.dispatch_table = {Tensor: lambda tensor: (torch.from_numpy, (tensor.numpy(),))}
    pickler.dump(batch)
    return torch.frombuffer(stream.getbuffer(), dtype=torch.uint8)


def _ignore_sigint(worker_id: int) -> None:
    """Keep workers alive on Ctrl-C, which the trainer handles."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
