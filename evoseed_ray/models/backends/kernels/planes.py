"""Device functions that read and write a feature map, which has one plane, or a high and a low plane."""

import triton
import triton.language as tl


@triton.jit
def load_values(pointers: tl.tensor, plane_stride: tl.tensor, mask: tl.tensor, SPLIT: tl.constexpr) -> tl.tensor:
    """Return float32 values, and zeros outside `mask`."""
    values = tl.load(pointers, mask, 0.0).to(tl.float32)
    if SPLIT:
        values += tl.load(pointers + plane_stride, mask, 0.0).to(tl.float32)
    return values


@triton.jit
def store_values(
    pointers: tl.tensor, plane_stride: tl.tensor, values: tl.tensor, mask: tl.tensor, SPLIT: tl.constexpr
) -> None:
    high = values.to(pointers.dtype.element_ty)
    tl.store(pointers, high, mask)
    if SPLIT:
        tl.store(pointers + plane_stride, (values - high.to(tl.float32)).to(pointers.dtype.element_ty), mask)


@triton.jit
def open_descriptor(
    source: tl.tensor, shape: tl.tuple, strides: tl.tuple, BLOCK_SHAPE: tl.constexpr, TMA: tl.constexpr
) -> tl.tensor_descriptor:
    """Return `source`, which with `TMA` is a descriptor from the host, or else a descriptor for that pointer.

    Without a tensor memory accelerator, the compiler turns a descriptor into pointer arithmetic. It emits 16-byte,
    pipelined accesses only for a descriptor that is made in the kernel, where it can see the alignment.
    `strides` omits the last stride, which is 1.
    """
    return source if TMA else tl.make_tensor_descriptor(source, shape, strides + (1,), BLOCK_SHAPE)  # noqa: RUF005
