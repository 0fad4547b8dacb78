"""Our data, weights and optimizers in Detectron2's own `DefaultTrainer`."""

import weakref
from pathlib import Path
from typing import Any, override

import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import CfgNode
from detectron2.data import (
    build_detection_test_loader,
    build_detection_train_loader,
    get_detection_dataset_dicts,
)
from detectron2.engine import DefaultTrainer, HookBase, hooks
from torch import nn

from plate_det2.config import YacsAdapter
from plate_det2.data import PlateEvaluator, ThermalDatasetMapper, build_train_sampler
from plate_det2.data.catalog import load_registered_datasets
from plate_det2.engine.build import fit_anchors_to_images
from plate_det2.engine.hooks.ema import EMAHook
from plate_det2.engine.trainer import MIN_ITERATIONS_BEFORE_NORM_FREEZE
from plate_det2.errors import InputError
from plate_det2.modeling.weights import load_weights

# The keys that need our own trainer's schedule, and the value at which each is off.
UNSUPPORTED_SOLVER_KEYS = {"MINUTES": 0, "PATIENCE": 0, "ROUNDS": 1, "CAPPED_WARMUP_ITERS": 0}


class PlateCheckpointer(DetectionCheckpointer):
    """A `DetectionCheckpointer` that reads starting weights as `load_weights` does.

    It accepts zoo names, Hugging Face addresses, .safetensors models and timm's ResNets, executes
    no code from a file, and rejects weights that would compute the wrong features.
    """

    def load(self, path: str, checkpointables: list[str] | None = None) -> dict[str, Any]:
        """Load weights, or a .pth checkpoint with the state of the `checkpointables`."""
        is_last_checkpoint = self.has_checkpoint() and path == self.get_checkpoint_file()
        has_state = is_last_checkpoint or (self.checkpointables and Path(path).suffix == ".pth")
        if not path or (has_state and checkpointables != []):
            return super().load(path, checkpointables)
        load_weights(self.model, path)
        return {}


class PlateDefaultTrainer(DefaultTrainer):
    """`DefaultTrainer` with `ThermalDatasetMapper`, `PlateEvaluator` and `PlateCheckpointer`.

    It also builds SOLVER.OPTIMIZER, fits open anchors to DATASETS.TRAIN, and applies CLIP_NORM,
    FIX_NORMS_AT and AVERAGE_WEIGHTS. The EMA replaces the weights after the last iteration.
    On a CPU, it trains in float32.
    """

    def __init__(self, cfg: CfgNode) -> None:
        for name, value in UNSUPPORTED_SOLVER_KEYS.items():
            if cfg.SOLVER[name] != value:
                raise InputError(
                    f"PlateDefaultTrainer needs SOLVER.{name} {value}, got {cfg.SOLVER[name]}. "
                    "Use plate-det2 train-net for that key."
                )
        cfg = cfg.clone()
        cfg.defrost()
        cfg.SOLVER.AMP.ENABLED &= cfg.MODEL.DEVICE.startswith("cuda")
        super().__init__(cfg)
        self.checkpointer = PlateCheckpointer(
            self.model, cfg.OUTPUT_DIR, trainer=weakref.proxy(self)
        )

    @classmethod
    @override
    def build_model(cls, cfg: CfgNode) -> nn.Module:
        adapter = YacsAdapter(cfg.clone())
        adapter.config.defrost()
        if cfg.DATASETS.TRAIN and not adapter.has_stock_anchors():
            images = load_registered_datasets({"train": cfg.DATASETS.TRAIN}).splits["train"]
            fit_anchors_to_images(adapter, images, adapter.get_resize_spec())
        return super().build_model(adapter.config)

    @classmethod
    @override
    def build_optimizer(cls, cfg: CfgNode, model: nn.Module) -> torch.optim.Optimizer:
        optimizer = YacsAdapter(cfg).build_optimizer(model)

        def clip_gradients(optimizer: torch.optim.Optimizer, *arguments: Any) -> None:
            # Under AMP, a fused optimizer receives scaled gradients and their `grad_scale`.
            scale = getattr(optimizer, "grad_scale", None)
            max_norm = cfg.SOLVER.CLIP_NORM * (1.0 if scale is None else float(scale))
            nn.utils.clip_grad_norm_(model.parameters(), max_norm)

        if cfg.SOLVER.CLIP_NORM:
            optimizer.register_step_pre_hook(clip_gradients)
        return optimizer

    @classmethod
    @override
    def build_train_loader(cls, cfg: CfgNode) -> Any:
        arguments = {"mapper": ThermalDatasetMapper(cfg, True)}
        if cfg.DATALOADER.SAMPLER_TRAIN != "RepeatFactorTrainingSampler":
            return build_detection_train_loader(cfg, **arguments)
        options = YacsAdapter(cfg).options
        dataset = get_detection_dataset_dicts(options.train_sets, options.filter_empty)
        sampler = build_train_sampler(dataset, options.repeat_threshold, options.repeat_sqrt)
        return build_detection_train_loader(cfg, dataset=dataset, sampler=sampler, **arguments)

    @classmethod
    @override
    def build_test_loader(cls, cfg: CfgNode, dataset_name: str) -> Any:
        mapper = ThermalDatasetMapper(cfg, False)
        return build_detection_test_loader(cfg, dataset_name, mapper=mapper)

    @classmethod
    @override
    def build_evaluator(cls, cfg: CfgNode, dataset_name: str) -> PlateEvaluator:
        return PlateEvaluator(dataset_name, output_dir=str(Path(cfg.OUTPUT_DIR, "inference")))

    @override
    def build_hooks(self) -> list[HookBase | None]:
        model = getattr(self.model, "module", self.model)
        ema = _FinalEMAHook(model) if self.cfg.SOLVER.AVERAGE_WEIGHTS else None
        return [hooks.CallbackHook(before_step=_freeze_norms_if_due), ema, *super().build_hooks()]

    @override
    def state_dict(self) -> dict[str, Any]:
        # Detectron2 0.6 leaves out the optimizer.
        return super().state_dict() | {"_trainer": self._trainer.state_dict()}

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._trainer.load_state_dict(state_dict["_trainer"])


def _freeze_norms_if_due(trainer: DefaultTrainer) -> None:
    freeze_iter = trainer.cfg.SOLVER.FIX_NORMS_AT * trainer.max_iter
    if trainer.iter >= max(freeze_iter, MIN_ITERATIONS_BEFORE_NORM_FREEZE):
        for module in trainer.model.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.eval()


class _FinalEMAHook(EMAHook):
    def after_step(self) -> None:
        self.update(self.trainer.iter + 1)
        if self.trainer.iter + 1 == self.trainer.max_iter:
            torch._foreach_copy_(self._trained_tensors, self._averaged_tensors)
