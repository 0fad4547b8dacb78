import json
import os
import pickle

import pytest
import safetensors.torch
import timm
import torch
from detectron2.checkpoint import DetectionCheckpointer

from plate_det2.config import load_config
from plate_det2.errors import InputError
from plate_det2.model_zoo import CONFIGS
from plate_det2.modeling.weights import load_weights
from tests.helpers.configs import LEAN
from tests.helpers.detectron2_configs import TINY_RESNET

PLAIN = "power_equipment/mask_rcnn_R_50_FPN.yaml"
GATED = "power_equipment/mask_rcnn_SE_R_50_FPN.yaml"
CAFFE = ["INPUT.FORMAT", "BGR", "MODEL.RESNETS.STRIDE_IN_1X1", "True"]
CAFFE += ["MODEL.PIXEL_MEAN", "[103.53, 116.28, 123.675]", "MODEL.PIXEL_STD", "[1.0, 1.0, 1.0]"]
IMAGES = torch.randn(1, 3, 64, 64, generator=torch.Generator().manual_seed(0))


def build_model(config, *overrides):
    return load_config(CONFIGS / config, overrides).build_model().eval()


def randomize_norms(model):
    """Fresh norms are the identity or zero, which would hide a mix-up among them."""
    for key, value in model.state_dict().items():
        if value.ndim == 1:
            value.uniform_(0.5, 1.0) if key.endswith(("weight", "var")) else value.normal_(0, 0.1)
    return model.eval()


def write_timm_weights(name, directory):
    reference = randomize_norms(timm.create_model(name))
    safetensors.torch.save_file(reference.state_dict(), directory / f"{name}.safetensors")
    return reference, str(directory / f"{name}.safetensors")


@pytest.mark.parametrize(
    ("name", "config"),
    [("seresnet50", GATED), ("resnet50", GATED), ("resnet50", PLAIN), ("resnet18", LEAN)],
)
def test_load_weights_reproduces_timm_features(name, config, tmp_path):
    reference, path = write_timm_weights(name, tmp_path)
    model = build_model(config)
    load_weights(model, path)
    expected = reference.forward_intermediates(IMAGES, intermediates_only=True)
    for stage, features in model.backbone.bottom_up(IMAGES).items():
        torch.testing.assert_close(features, expected[int(stage[-1]) - 1], atol=1e-4, rtol=1e-4)


def test_se_gates_train_in_frozen_stages_and_initialize_once(tmp_path):
    model = build_model(GATED)
    load_weights(model, write_timm_weights("resnet50", tmp_path)[1])
    block = model.backbone.bottom_up.res2[0]
    sum(features.sum() for features in model.backbone(IMAGES).values()).backward()
    assert not block.conv1.weight.requires_grad
    assert block.se.fc2.weight.grad.abs().sum() > 0

    torch.save({"model": model.state_dict()}, tmp_path / "gated.pth")
    again = build_model(GATED)
    load_weights(again, str(tmp_path / "gated.pth"))
    torch.testing.assert_close(again.state_dict(), model.state_dict())


def test_coco_weights_initialize_se_model_as_identity(tmp_path):
    coco = randomize_norms(build_model(PLAIN, *CAFFE, "MODEL.ROI_HEADS.NUM_CLASSES", "80"))
    arrays = {key: value.numpy() for key, value in coco.state_dict().items()}
    path = tmp_path / "model_final.pkl"
    path.write_bytes(pickle.dumps({"model": arrays, "__author__": "Detectron2 Model Zoo"}, 2))

    model = build_model(GATED, *CAFFE)
    load_weights(model, str(path))
    torch.testing.assert_close(model.backbone(IMAGES), coco.backbone(IMAGES), atol=1e-4, rtol=1e-4)
    assert model.roi_heads.box_head.fc1.weight.equal(coco.roi_heads.box_head.fc1.weight)
    with pytest.raises(InputError, match=r"FORMAT BGR.*STRIDE_IN_1X1 True"):
        load_weights(build_model(GATED), str(path))


@pytest.mark.parametrize(
    ("name", "config", "overrides", "message"),
    [
        ("resnet18", PLAIN, [], "do not fit"),
        ("resnet34", LEAN, [], "do not fit"),
        ("seresnet50", PLAIN, [], "do not fit"),
        ("mobilenetv3_small_050", LEAN, [], "do not fit"),
        ("resnet50", PLAIN, ["MODEL.RESNETS.STRIDE_IN_1X1", "True"], "STRIDE_IN_1X1 False"),
        ("resnet18", LEAN, ["INPUT.FORMAT", "BGR"], "FORMAT RGB"),
    ],
)
def test_load_weights_rejects_incompatible_weights(name, config, overrides, message, tmp_path):
    with pytest.raises(InputError, match=message):
        load_weights(build_model(config, *overrides), write_timm_weights(name, tmp_path)[1])


@pytest.mark.parametrize("suffix", [".pkl", ".pth"])
def test_read_weights_executes_no_pickled_code(suffix, tmp_path):
    class MakesADirectory:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    path = tmp_path / f"weights{suffix}"
    path.write_bytes(pickle.dumps({"model": MakesADirectory()}, 2))
    with pytest.raises(InputError, match="more than plain weights"):
        load_weights(build_model(LEAN), str(path))
    assert not (tmp_path / "made").exists()


def build_tiny_model(*overrides):
    return build_model(PLAIN, *TINY_RESNET, *overrides)


@pytest.mark.parametrize(
    "config_text",
    [
        "{INPUT: {FORMAT: BGR}, MODEL: {PIXEL_STD: [1.0, 1.0, 1.0]}}",
        "model: {_target_: !!python/name:os.mkdir '', input_format: BGR}",
    ],
)
def test_load_weights_reads_convention_from_sibling_config(config_text, tmp_path):
    torch.save({"model": build_tiny_model(*CAFFE).state_dict()}, path := tmp_path / "final.pth")
    (tmp_path / "config.yaml").write_text(config_text)
    load_weights(build_tiny_model(*CAFFE), str(path))
    with pytest.raises(InputError, match="FORMAT BGR"):
        load_weights(build_tiny_model(), str(path))


def test_load_weights_accepts_group_norm_zoo_model(tmp_path):
    widths = ["MODEL.RESNETS.STEM_OUT_CHANNELS", "32", "MODEL.RESNETS.WIDTH_PER_GROUP", "32"]
    overrides = [
        *CAFFE,
        *widths,
        "MODEL.RESNETS.NORM",
        "GN",
        "MODEL.RESNETS.STRIDE_IN_1X1",
        "False",
    ]
    source, model = build_tiny_model(*overrides), build_tiny_model(*overrides)
    arrays = {key: value.numpy() for key, value in source.state_dict().items()}
    path = tmp_path / "model_final.pkl"
    path.write_bytes(pickle.dumps({"model": arrays, "__author__": "Detectron2 Model Zoo"}, 2))
    load_weights(model, str(path))
    torch.testing.assert_close(model.state_dict(), source.state_dict())


def test_load_weights_rejects_timm_resnext_in_bgr_config(tmp_path):
    overrides = ["MODEL.RESNETS.NUM_GROUPS", "32", "MODEL.RESNETS.WIDTH_PER_GROUP", "4"]
    model = build_model(PLAIN, *overrides, "INPUT.FORMAT", "BGR")
    with pytest.raises(InputError, match="FORMAT RGB"):
        load_weights(model, write_timm_weights("resnext50_32x4d", tmp_path)[1])


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"architecture": "resnetblur18"}, "anti-aliased"),
        ({"architecture": "resnetaa34"}, "anti-aliased"),
        ({"pretrained_cfg": {"mean": [0.5] * 3, "std": [0.5] * 3}}, r"PIXEL_MEAN \[127.5"),
    ],
)
def test_load_weights_reads_timm_config(config, message, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=message):
        load_weights(build_model(LEAN), write_timm_weights("resnet18", tmp_path)[1])


def test_detectron2_checkpointer_starts_se_model_as_identity(tmp_path):
    reference, path = write_timm_weights("resnet18", tmp_path)
    model = build_model("ablation/mask_rcnn_SE_R_18.py")
    DetectionCheckpointer(model).load(f"plate-det2://{path}+identity-se")
    expected = reference.forward_intermediates(IMAGES, intermediates_only=True)[3]
    torch.testing.assert_close(
        model.backbone.bottom_up(IMAGES)["res4"], expected, atol=1e-4, rtol=1e-4
    )
