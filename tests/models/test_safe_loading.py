"""Files in PyTorch's older format, which its own safe loader refuses."""

import io

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from evoseed_ray.models.safe_loading import read_old_format

DTYPES = ["float32", "float64", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint8", "bool"]


def saved(content):
    torch.save(content, file := io.BytesIO(), _use_new_zipfile_serialization=False)
    return file.getvalue()


@given(st.sampled_from(DTYPES), st.integers(0, 5), st.integers(1, 5))
def test_tensors_and_their_views_come_back_as_they_were(dtype, height, width):
    whole = (torch.arange(height * width) % 7).view(height, width).to(getattr(torch, dtype))
    wanted = {"whole": whole, "turned": whole.T, "part": whole[1:, ::2], "one": torch.tensor(3)}
    wanted |= torch.nn.BatchNorm1d(width).state_dict(keep_vars=True)
    torch.testing.assert_close(read_old_format(io.BytesIO(saved(wanted))), wanted, rtol=0, atol=0)


def test_a_file_that_is_cut_anywhere_is_refused():
    data = saved({"a": torch.ones(3), "b": torch.zeros(2).long()})
    for end in range(len(data)):
        with pytest.raises(Exception, match=r"truncated|out of input|tensor"):
            read_old_format(io.BytesIO(data[:end]))
