"""The U-Net's operations as Triton kernels.

A feature map is a P×N×H×W×C tensor of 16-bit floats, with C padded to a multiple of 8. P is 1 on the fast path. In
an exact pass P is 2, and each value is split into a high and a low float16 part: three tensor-core products then
approximate one float32 product (Ootomo and Yokota 2022).

No tile size and no order of summation depends on N, so an image has the same bits in any batch.

Integer parameters are not specialised, so one compiled kernel serves all layers with its tile size. A channel count
is passed in vectors of 8, which tells the compiler that 16-byte accesses are aligned.
"""
