"""The linear layers of the embedding, in float32. cuBLAS would choose its order of summation by the batch size."""

import triton.language as tl

from .compilation import define_kernel


@define_kernel
def linear_kernel(
    input_pointer: tl.tensor,
    weight_pointer: tl.tensor,
    bias_pointer: tl.tensor,
    output_pointer: tl.tensor,
    batch_size: tl.int32,
    input_count: tl.int32,
    output_count: tl.int32,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Compute a tile of input @ weight + bias. The weight is `input_count` × `output_count`."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    result = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in tl.range(0, input_count, 32):
        inner = first + tl.arange(0, 32)
        mask = (rows < batch_size) & (inner[None, :] < input_count)
        x = tl.load(input_pointer + rows * input_count + inner[None, :], mask, 0.0)
        mask = (inner[:, None] < input_count) & (columns < output_count)
        weight = tl.load(weight_pointer + inner[:, None] * output_count + columns, mask, 0.0)
        result = tl.dot(x, weight, result, input_precision="ieee")
    result += tl.load(bias_pointer + columns, columns < output_count, 0.0)
    tl.store(output_pointer + rows * output_count + columns, result, (rows < batch_size) & (columns < output_count))
