"""Compiles every kernel for real GPUs, which needs none."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import ROOT

# Per thread block, from NVIDIA's table of compute capabilities.
SHARED_BYTES = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10}


@pytest.mark.slow
@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_each_kernel_fits_the_shared_memory_and_serves_every_batch_size(capability):
    script, shared_bytes = Path(__file__).with_name("compile_for_target.py"), SHARED_BYTES[capability]
    command = [sys.executable, script, str(capability), str(shared_bytes)]
    kernels, new_kernel_count = json.loads(subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"}))
    source = "".join(path.read_text() for path in (ROOT / "evoseed_ray/models/backends/kernels").glob("*.py"))
    assert {name for name, _ in kernels} == set(re.findall(r"@define_kernel\ndef (\w+)", source))
    assert [(name, size) for name, size in kernels if size > shared_bytes] == []
    assert new_kernel_count == 0
