"""The shipped architectures with few channels, and random samples for them."""

import numpy as np
import torch
from detectron2.structures import Boxes, Instances, PolygonMasks

from tests.helpers.configs import load_small_config

NARROW = """
    MODEL.RESNETS.WIDTH_PER_GROUP 8 MODEL.FPN.OUT_CHANNELS 16 MODEL.ROI_BOX_HEAD.FC_DIM 32
    MODEL.ROI_MASK_HEAD.CONV_DIM 16 MODEL.RPN.PRE_NMS_TOPK_TRAIN 100
    MODEL.RPN.POST_NMS_TOPK_TRAIN 40 MODEL.RPN.BATCH_SIZE_PER_IMAGE 32
"""
NARROW_RESNET50 = "MODEL.RESNETS.RES2_OUT_CHANNELS 32 MODEL.RESNETS.NORM FrozenBN"
BASELINE, AUTO_MASK = "electrolyzer/baseline_R_50_FPN", "auto/mask_rcnn_R_18"


def build_narrow_model(name, overrides=""):
    overrides = f"{NARROW} {NARROW_RESNET50 if 'R_50' in name else ''} {overrides}"
    adapter = load_small_config(f"{name}.yaml", None, *overrides.split())
    torch.manual_seed(0)
    model = adapter.build_model()
    for key, tensor in model.state_dict().items():
        if ".norm." in key and tensor.ndim:
            tensor.uniform_(0.3, 0.6)  # so that a norm that is folded wrongly shows
    return model, adapter


def randomize_heads(model):
    """Spread the scores, which are nearly tied at initialization."""
    for param in (*model.proposal_generator.parameters(), *model.roi_heads.parameters()):
        torch.nn.init.normal_(param, std=param[0].numel() ** -0.5 if param.ndim > 1 else 0.1)
    return model


def make_samples(object_counts, seed=0):
    """Return noise images of different sizes, with triangles as objects."""
    random, samples = np.random.default_rng(seed), []
    for index, count in enumerate(object_counts):
        height, width = 64 - 5 * index, 90 - 7 * index
        corners = random.uniform(0, 1, (count, 2)) * (width - 40, height - 40)
        boxes = np.hstack([corners, corners + random.uniform(8, 40, (count, 2))])
        instances = Instances((height, width), gt_boxes=Boxes(torch.tensor(boxes)))
        instances.gt_classes = torch.arange(count) % 2
        instances.gt_masks = PolygonMasks([[box[[0, 1, 2, 1, 2, 3]]] for box in boxes])
        image = torch.from_numpy(random.integers(0, 256, (3, height, width), np.uint8))
        samples.append({"image": image, "instances": instances})
    return samples
