import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from draftline import kernels


@pytest.mark.parametrize("capability", [80, 89, 90, 100])
def test_every_kernel_compiles_and_fits(capability, tmp_path):
    pytest.importorskip("triton")
    done = subprocess.run(
        [sys.executable, "-m", "tests.kernels.compile_for", str(capability)],
        env=os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    source = "".join(path.read_text() for path in Path(kernels.__file__).parent.glob("*.py"))
    defined = set(re.findall(r"@jit\ndef (\w+_kernel)\(", source))
    launched = set(re.findall(r"\b(_\w+)\[(?:\(|grid\])|_launch\((\w+)", source))
    assert {"".join(names) for names in launched} == defined
    if capability < 89:  # no FP8
        defined -= {"_transpose_kernel", "_quantise_kernel"}
    if capability in (80, 89):  # too little shared memory
        defined -= {"_symmetric_matmul_kernel"}
    if capability != 90:
        defined -= {"_span_attention_tma_kernel", "_swiglu_matmul_kernel", "_swiglu_rescale_kernel"}
    assert set(done.stdout.split()) == defined
