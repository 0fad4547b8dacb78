"""Writers of small labeled directories in each supported format."""

import json
import zlib

import cv2
import numpy as np

from plate_det2.datasets import load_dataset
from plate_det2.datasets.importer import ImportOptions, import_dataset
from plate_det2.images import write_preview

WIDTH, HEIGHT = 64, 48
BOX = (8, 6, 24, 30)
CLASS_NAMES = ["F1", "hot spot", "短路"]
VOC_BOX_TEMPLATE = "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>"


def make_texture(seed, size=(WIDTH, HEIGHT)):
    coarse = np.random.default_rng(seed).integers(30, 220, (6, 8), dtype=np.uint8)
    return cv2.resize(coarse, size)


def write_test_image(path, pixels=None):
    """Write `pixels`, or a texture that depends on the last two parts of `path`."""
    seed = zlib.crc32("/".join(path.parts[-2:]).encode())
    write_preview(path, make_texture(seed) if pixels is None else pixels)
    return path


def write_file(path, content, encoding="utf-8"):
    """Write a string as it is, and other content as JSON."""
    path.parent.mkdir(parents=True, exist_ok=True)
    text = content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)
    path.write_bytes(text.encode(encoding))
    return path


def make_shape(label="F1", points=(BOX[:2], BOX[2:]), shape_type="rectangle", **overrides):
    shape = {"label": label, "points": points, "shape_type": shape_type, "group_id": None}
    return shape | overrides


def write_labelme(image_path, shapes=None, **overrides):
    content = {
        "shapes": [make_shape()] if shapes is None else shapes,
        "imagePath": image_path.name,
        "imageData": None,
        "imageWidth": WIDTH,
        "imageHeight": HEIGHT,
    }
    return write_file(image_path.with_suffix(".json"), content | overrides)


def write_coco_file(path, annotations=({},), categories=((1, "F1"),), image_names=("a.png",)):
    defaults = {"image_id": 0, "category_id": categories[-1][0], "bbox": [8, 6, 16, 24]}
    content = {
        "images": [
            {"id": index, "file_name": name, "width": WIDTH, "height": HEIGHT}
            for index, name in enumerate(image_names)
        ],
        "categories": [{"id": number, "name": name} for number, name in categories],
        "annotations": [defaults | annotation for annotation in annotations],
    }
    return write_file(path, content)


def make_via_region(box=BOX, **region_attributes):
    x0, y0, x1, y1 = box
    shape = {"name": "rect", "x": x0, "y": y0, "width": x1 - x0, "height": y1 - y0}
    return {"shape_attributes": shape, "region_attributes": region_attributes}


def make_via_export(regions, image_name="a.png"):
    entry = {"filename": image_name, "size": 4096, "regions": regions, "file_attributes": {}}
    return {f"{image_name}4096": entry}


def write_labelme_boxes(image_path, objects):
    shapes = [make_shape(name, [box[:2], box[2:]]) for name, box in objects]
    return write_labelme(image_path, shapes)


def write_coco_boxes(image_path, objects):
    annotations = [
        {"category_id": CLASS_NAMES.index(name), "bbox": [x0, y0, x1 - x0, y1 - y0]}
        for name, (x0, y0, x1, y1) in objects
    ]
    categories = list(enumerate(CLASS_NAMES))
    return write_coco_file(
        image_path.with_suffix(".json"), annotations, categories, [image_path.name]
    )


def write_via_boxes(image_path, objects):
    regions = [make_via_region(box, fault=name) for name, box in objects]
    return write_file(image_path.with_suffix(".json"), make_via_export(regions, image_path.name))


def write_voc_boxes(image_path, objects):
    body = "".join(
        f"<object><name>{name}</name>{VOC_BOX_TEMPLATE.format(x0 + 1, y0 + 1, x1, y1)}</object>"
        for name, (x0, y0, x1, y1) in objects
    )
    size = f"<size><width>{WIDTH}</width><height>{HEIGHT}</height></size>"
    return write_file(image_path.with_suffix(".xml"), f"<annotation>{size}\n{body}</annotation>")


def write_yolo_boxes(image_path, objects):
    write_file(image_path.with_name("classes.txt"), "\n".join(CLASS_NAMES))
    lines = [
        f"{CLASS_NAMES.index(name)} {(x0 + x1) / 2 / WIDTH} {(y0 + y1) / 2 / HEIGHT} "
        f"{(x1 - x0) / WIDTH} {(y1 - y0) / HEIGHT}\n"
        for name, (x0, y0, x1, y1) in objects
    ]
    return write_file(image_path.with_suffix(".txt"), "".join(lines))


# Each takes an image path and (class name, XYXY box) pairs, and returns the label file's path.
BOX_WRITERS = [
    write_labelme_boxes,
    write_coco_boxes,
    write_via_boxes,
    write_voc_boxes,
    write_yolo_boxes,
]


def write_labeled_images(directory, seeds, label="F1"):
    for seed in seeds:
        image_path = write_test_image(directory / f"{seed}.png", make_texture(seed))
        write_labelme(image_path, [make_shape(label)])


def import_and_load(directory, output_name="out", **options):
    """Import `directory/in`, and load the written dataset."""
    import_dataset(directory / "in", directory / output_name, ImportOptions(**options))
    return load_dataset(directory / output_name)


def load_single_image(directory):
    dataset = load_dataset(directory)
    (image,) = dataset
    return image, dataset.diagnostics


def get_objects(image):
    return [
        (annotation.label, tuple(round(value, 2) for value in annotation.box))
        for annotation in image.annotations
    ]


def get_splits_by_name(dataset):
    return {image.path.name: split for split, images in dataset.splits.items() for image in images}


def read_directory_tree(directory):
    """Map each relative path, including hidden ones, to its bytes, or None for a directory."""
    return {
        path.relative_to(directory).as_posix(): path.read_bytes() if path.is_file() else None
        for path in directory.rglob("*")
    }
