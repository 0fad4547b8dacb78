"""The `export` command."""

from pathlib import Path
from typing import Annotated

from typer import Option

from plate_det2.cli.error_handling import exit_if_skipped
from plate_det2.cli.options import Model
from plate_det2.errors import InputError
from plate_det2.utils.file_io import check_output_is_empty

MAX_VERIFICATION_IMAGE_COUNT = 8


def run_export(
    model: Model,
    output: Annotated[Path, Option(help="A new .onnx, .pth or .safetensors file.")],
    images: Annotated[
        Path | None, Option(help="Also verify an ONNX export on up to 8 of these images.")
    ] = None,
    int8: Annotated[
        Path | None,
        Option(metavar="DATA", help="Quantize an ONNX export, calibrated on this dataset."),
    ] = None,
    half: Annotated[
        bool, Option("--half", help="Store a .safetensors in float16, at half the size.")
    ] = False,
    config: Annotated[Path | None, Option(help="The config of a .pth without metadata.")] = None,
    classes: Annotated[
        str, Option(help="The comma-separated class names of a .pth without metadata, in order.")
    ] = "",
) -> None:
    """Convert a model to another format."""
    check_output_is_empty(output)
    suffix = output.suffix.lower()
    if suffix not in (".onnx", ".pth", ".safetensors"):
        raise InputError(f"--output must end in .onnx, .pth or .safetensors, got {output.name}.")
    if half and suffix != ".safetensors":
        raise InputError(f"--half needs a .safetensors output, got {output.name}.")
    if (int8 or images) and suffix != ".onnx":
        raise InputError(f"--int8 and --images need an .onnx output, got {output.name}.")
    if int8 and images:
        raise InputError("--int8 verifies the export on the images of DATA. Omit --images.")
    if suffix == ".onnx":
        return _export_int8(model, output, int8) if int8 else _export_onnx(model, output, images)

    from plate_det2.export.conversion import to_pth, to_safetensors

    if suffix == ".pth":
        print(f"Wrote {output} and its config, {to_pth(model, output)}.")
    else:
        class_names = [name.strip() for name in classes.split(",") if name]
        to_safetensors(model, output, config, class_names, half)
        print(f"Wrote {output}.")


def _export_onnx(model: str, output_path: Path, image_source: Path | None) -> None:
    from plate_det2.export.onnx import OnnxExport
    from plate_det2.images import UnreadableImage, find_images, iter_images

    paths = find_images(image_source)[:MAX_VERIFICATION_IMAGE_COUNT] if image_source else []
    export = OnnxExport(model)
    results = list(iter_images(paths, export.info.temperature_scale))
    images = [result for result in results if not isinstance(result, UnreadableImage)]
    input_count = export.write(output_path, images)
    print(f"Wrote {output_path}. Its outputs match PyTorch's on {input_count} inputs.")
    exit_if_skipped([result.message for result in results if isinstance(result, UnreadableImage)])


def _export_int8(model: str, output_path: Path, dataset_directory: Path) -> None:
    from plate_det2.datasets import load_dataset
    from plate_det2.export.onnx import OnnxExport
    from plate_det2.export.quantization import write_int8

    dataset = load_dataset(dataset_directory)
    float32, int8 = write_int8(OnnxExport(model), dataset, output_path)
    print(
        f"Wrote {output_path}. Its AP is {int8.AP:.1f} ({int8.AP - float32.AP:+.1f}), and its "
        f"latency is {int8.milliseconds:.1f} ms per image (float32: {float32.milliseconds:.1f} ms)."
    )
    if int8.milliseconds >= float32.milliseconds:
        print("On this CPU, int8 is not faster. Export without --int8.")
