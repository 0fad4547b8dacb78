"""One interface to a config, whichever style it is written in."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import torch
from detectron2.data.transforms import Augmentation
from detectron2.engine import HookBase
from detectron2.modeling import GeneralizedRCNN
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
)

from plate_det2.checkpoint.metadata import FittedAnchors, ModelMetadata, StoredConfig
from plate_det2.data import PlateEvaluator
from plate_det2.errors import InputError
from plate_det2.images import IntensityNormalizer
from plate_det2.modeling.path_handler import remove_zoo_prefix
from plate_det2.structures.resize import ResizeSpec
from plate_det2.utils.parsing import format_validation_error


class TrainOptions(BaseModel):
    """A read-only view of a config's plain training values. run.json stores the field names."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    # The defaults are Detectron2's behavior, for a key that a config lacks.
    output_dir: Path
    weights: Annotated[str, AfterValidator(remove_zoo_prefix)] = ""
    train_sets: list[str]
    test_sets: list[str]
    max_iter: PositiveInt
    minutes: NonNegativeFloat = 0.0
    capped_warmup_iters: NonNegativeInt = 0
    eval_period: NonNegativeInt = 0
    log_period: PositiveInt = 20
    checkpoint_period: NonNegativeInt = 5000
    max_checkpoint_count: PositiveInt | None = None
    patience: NonNegativeInt = 0
    batch_size: PositiveInt
    num_workers: NonNegativeInt = 0
    repeat_threshold: NonNegativeFloat = 0.0
    repeat_sqrt: bool = True
    aspect_ratio_grouping: bool = True
    filter_empty: bool = True
    mask_format: Literal["polygon", "bitmask"] = "polygon"
    recompute_boxes: bool = False
    clip_norm: NonNegativeFloat = 0.0
    average_weights: bool = False
    fix_norms_at: NonNegativeFloat = 1.0
    rounds: PositiveInt = 1
    seed: int = -1
    device: str = "auto"
    amp: bool = False
    cudnn_benchmark: bool = False
    float32_precision: Literal["", "highest", "high", "medium"] = ""

    def get_device(self) -> torch.device:
        """Resolve `device`. Raise `InputError` if it is invalid or unavailable."""
        if self.device == "auto":
            return torch.device("cuda" if torch.cuda.is_available() else "cpu")
        if self.device.startswith("cuda") and not torch.cuda.is_available():
            raise InputError(f"The config's device is {self.device}, but there is no CUDA GPU.")
        with wrap_config_errors("The config's device"):
            return torch.device(self.device)


class InputPlan(NamedTuple):
    """The input sizes, augmentation and pyramid levels for a config derived from configs/lean.

    Attributes:
        resize_spec: The size of a whole image.
        crop_size: The (width, height) of a training crop.
        batch_size: The number of crops in a batch.
        flips: Whether to flip horizontally, and whether to flip vertically.
        levels: The FPN's levels, such as 3 for p3. The RoI heads use the first.
        proposal_levels: The RPN's levels.
    """

    resize_spec: ResizeSpec
    crop_size: list[int]
    batch_size: int
    flips: list[bool]
    levels: list[int]
    proposal_levels: list[int]


class TestSetup(NamedTuple):
    """What the loader and the evaluator of one test dataset need."""

    dataset_name: str
    metadata: ModelMetadata
    output_directory: Path
    max_workers: int


class ConfigAdapter(ABC):
    """Reads and edits `config`, which is the only state: every other value is derived from it."""

    # The dotted config key of each field of `TrainOptions`.
    OPTION_KEYS: ClassVar[Mapping[str, str]]

    def __init__(self, config: Any) -> None:
        self.config = config
        # Invalid values raise here, and not in the middle of a run.
        _ = self.options, self.get_resize_spec()

    @property
    def options(self) -> TrainOptions:
        """The current training values. Change them with `set_options`."""
        return TrainOptions(**self._read_options())

    def set_options(self, **values: Any) -> None:
        """Validate `values`, named as in `TrainOptions`, and write them to the config."""
        with wrap_config_errors("The options"):
            validated = TrainOptions(**self._read_options() | values).model_dump(mode="json")
        validated["weights"] = values.get("weights")  # with its plate-det2:// prefix, if any
        self.set_values({self.OPTION_KEYS[name]: validated[name] for name in values})

    def set_values(self, values: Mapping[str, Any]) -> None:
        """Write `values`, by dotted key, to the config."""
        for key, value in values.items():
            self._set_value(key, value)

    def set_run_length(self, max_iter: int) -> None:
        """Train for `max_iter` iterations, with the same shape of learning rate schedule."""
        self.set_options(max_iter=max_iter, minutes=0)

    def use_trained_model(self, metadata: ModelMetadata, uri: str) -> None:
        """Set the weights to `uri`, and the anchors to those that the model was trained with."""
        self.set_options(weights=uri)
        if metadata.anchors:
            self.set_anchors(metadata.anchors)

    def scale_to_world_size(self, world_size: int) -> None:  # noqa: B027
        """Apply SOLVER.REFERENCE_WORLD_SIZE, which only yacs configs have."""

    def build_hooks(self) -> list[HookBase]:
        """Build the user's own hooks."""
        return []

    def has_custom_data(self) -> bool:
        """Return whether the training dataset, mapper or loader is the user's own."""
        return False

    def build_custom_data(self, normalizer: IntensityNormalizer) -> Any:
        """If `has_custom_data`, build a `MappedDataset` or an iterable of batches."""
        raise NotImplementedError

    def has_custom_evaluator(self) -> bool:
        """Return whether the evaluator is the user's own."""
        return False

    def build_evaluator(self, setup: TestSetup) -> Any:
        """Build the `DatasetEvaluator` of a test dataset."""
        return PlateEvaluator(
            setup.dataset_name,
            output_dir=str(setup.output_directory),
            class_names=setup.metadata.class_names,
        )

    @abstractmethod
    def build_test_loader(self, setup: TestSetup) -> Any:
        """Build Detectron2's loader for a test dataset."""

    @abstractmethod
    def check_supported(self) -> None:
        """Raise an `InputError` that names a key that our trainer does not support."""

    @abstractmethod
    def check_model(self, model: GeneralizedRCNN) -> None:
        """Raise an `InputError` that names a key that `model`, from `build_model`, ignores."""

    @abstractmethod
    def cap_warmup(self) -> None:
        """Turn a default linear warm-up into `capped_warmup_iters`, for a run of any length."""

    @abstractmethod
    def _read_options(self) -> dict[str, Any]: ...

    @abstractmethod
    def _set_value(self, key: str, value: Any) -> None: ...

    @abstractmethod
    def build_model(self) -> GeneralizedRCNN:
        """Build the model with initial weights, on the CPU."""

    @abstractmethod
    def build_optimizer(self, model: GeneralizedRCNN) -> torch.optim.Optimizer:
        """Build the optimizer for `model`."""

    @abstractmethod
    def build_lr_multiplier(self) -> Callable[[float], float]:
        """Build the map from progress, in [0, 1), to a learning rate factor."""

    @abstractmethod
    def build_augmentations(self) -> list[Augmentation]:
        """Build the training augmentations, with the resize."""

    @abstractmethod
    def get_resize_spec(self) -> ResizeSpec:
        """Return the input size for inference."""

    @abstractmethod
    def serialize(self) -> StoredConfig:
        """Return the config as a model file stores it, without paths, datasets or the device."""

    @abstractmethod
    def is_added_key(self, key_path: Sequence[str]) -> bool:
        """Return whether a key that a stored config lacks comes from a later release."""

    @abstractmethod
    def set_class_count(self, class_count: int) -> None:
        """Set the number of foreground classes of every head."""

    @abstractmethod
    def get_anchor_level_count(self) -> int:
        """Return the number of feature levels that the RPN uses."""

    @abstractmethod
    def has_stock_anchors(self) -> bool:
        """Return whether the anchor generator is Detectron2's default one."""

    @abstractmethod
    def set_anchors(self, anchors: FittedAnchors) -> None:
        """Set the anchor shapes or orientation, if the config leaves them to the data."""

    @abstractmethod
    def apply_input_plan(self, plan: InputPlan) -> None:
        """Write `plan` to a config that derives from configs/lean."""


@contextmanager
def wrap_config_errors(source: str) -> Iterator[None]:
    """Convert any exception to an `InputError` whose message starts with `source`.

    yacs, OmegaConf and Detectron2 report an invalid config with almost every exception type.
    """
    try:
        yield
    except InputError:
        raise
    except ValidationError as error:
        raise InputError(f"{source}: {format_validation_error(error)}") from error
    except Exception as error:
        cause = str(error.args[0]) if isinstance(error, KeyError) else str(error)
        raise InputError(f"{source}: {' '.join(cause.split()) or repr(error)}") from error
