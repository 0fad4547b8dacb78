# mypy: ignore-errors
"""Triton kernels whose launch shapes do not depend on tensor values. Importing needs Triton."""

import triton
import triton.language as tl


@triton.jit
def nms_kernel(
    boxes, scores, output, box_count, max_count, lower, upper, sigma, block_size: tl.constexpr
):
    """Run the sequential Gaussian NMS on one group of boxes per program."""
    start = tl.program_id(0) * box_count
    index = tl.arange(0, block_size)
    in_range = index < box_count
    pointer = boxes + (start + index) * 4
    x1, y1 = tl.load(pointer, in_range, 0.0), tl.load(pointer + 1, in_range, 0.0)
    x2, y2 = tl.load(pointer + 2, in_range, 0.0), tl.load(pointer + 3, in_range, 0.0)
    area = (x2 - x1) * (y2 - y1)
    pending = tl.load(scores + start + index, in_range, -1.0)
    result = tl.full((block_size,), -1.0, tl.float32)
    best_score, best_index = tl.max(pending, 0, return_indices=True)
    selected_count = 0
    while (selected_count < max_count) & (best_score >= 0):
        best = boxes + (start + best_index) * 4
        left, top = tl.load(best), tl.load(best + 1)
        right, bottom = tl.load(best + 2), tl.load(best + 3)
        width = tl.maximum(tl.minimum(x2, right) - tl.maximum(x1, left), 0.0)
        height = tl.maximum(tl.minimum(y2, bottom) - tl.maximum(y1, top), 0.0)
        iou = width * height / (area + (right - left) * (bottom - top) - width * height)
        result = tl.where(index == best_index, best_score, result)
        is_done = (pending < 0) | (index == best_index) | (iou > upper)
        decayed = tl.where(iou > lower, pending * tl.exp(-iou * iou / sigma), pending)
        pending = tl.where(is_done, -1.0, decayed)
        best_score, best_index = tl.max(pending, 0, return_indices=True)
        selected_count += 1
    tl.store(output + start + index, result, in_range)


@triton.jit
def _locate_sample(position, size):
    """Return the two pixels beside a sample on one axis, and their interpolation weights."""
    is_inside = ((position >= -1.0) & (position <= size)).to(tl.float32)
    position = tl.minimum(tl.maximum(position, 0.0), size - 1.0)
    low = position.to(tl.int32)
    fraction = position - low
    return low, tl.minimum(low + 1, size - 1), (1 - fraction) * is_inside, fraction * is_inside


@triton.jit
def roi_align_kernel(
    table,
    boxes,
    maps,
    pooled,
    channel_count,
    sampling_ratio,
    output_height: tl.constexpr,
    output_width: tl.constexpr,
    block_size: tl.constexpr,
    is_backward: tl.constexpr,
):
    """Pool one bin of one RoI per program or, backward, add its gradient to `table`.

    `table` is (pixels, C), `boxes` is (R, 4) in feature pixels, `maps` is (R, 3): the first
    row in `table`, height and width of each RoI's feature map. `pooled` is (R, H, W, C).
    """
    program = tl.program_id(0)
    roi = program // (output_height * output_width)
    bin_row, bin_column = program // output_width % output_height, program % output_width
    x1, y1 = tl.load(boxes + roi * 4), tl.load(boxes + roi * 4 + 1)
    bin_width = (tl.load(boxes + roi * 4 + 2) - x1) / output_width
    bin_height = (tl.load(boxes + roi * 4 + 3) - y1) / output_height
    first_row = tl.load(maps + roi * 3)
    height = tl.load(maps + roi * 3 + 1).to(tl.int32)
    width = tl.load(maps + roi * 3 + 2).to(tl.int32)
    x_count = tl.where(sampling_ratio > 0, sampling_ratio, tl.ceil(bin_width).to(tl.int32))
    y_count = tl.where(sampling_ratio > 0, sampling_ratio, tl.ceil(bin_height).to(tl.int32))
    sample_weight = 1.0 / tl.maximum(x_count * y_count, 1)

    channel = tl.arange(0, block_size)
    in_range = channel < channel_count
    bin_pointer = pooled + program.to(tl.int64) * channel_count + channel
    if is_backward:
        value = tl.load(bin_pointer, in_range, 0.0).to(tl.float32) * sample_weight
    else:
        value = tl.zeros((block_size,), tl.float32)
    for y_index in range(y_count):
        y = y1 + bin_height * (bin_row + (y_index + 0.5) / y_count)
        top, bottom, top_weight, bottom_weight = _locate_sample(y, height)
        for x_index in range(x_count):
            x = x1 + bin_width * (bin_column + (x_index + 0.5) / x_count)
            left, right, left_weight, right_weight = _locate_sample(x, width)
            for corner in tl.static_range(4):
                row = top if corner < 2 else bottom
                column = left if corner % 2 == 0 else right
                weight = top_weight if corner < 2 else bottom_weight
                weight *= left_weight if corner % 2 == 0 else right_weight
                pointer = table + (first_row + row * width + column) * channel_count + channel
                if is_backward:
                    tl.atomic_add(pointer, value * weight, in_range, sem="relaxed")
                else:
                    value += tl.load(pointer, in_range, 0.0).to(tl.float32) * weight
    if not is_backward:
        tl.store(bin_pointer, value * sample_weight, in_range)
