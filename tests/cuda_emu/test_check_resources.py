import shutil

import pytest

from tests.cuda_emu import check_resources

# A register array with a run-time index has to live in local memory.
KERNEL = """
__global__ void lookup(float* out, int at) {
  float table[64];
  for (int i = 0; i < 64; ++i) table[i] = out[i];
  for (int i = 0; i < at; ++i) table[%s] += out[i + 64];
  for (int i = 0; i < 64; ++i) out[i] = table[63 - i];
}
"""


@pytest.mark.skipif(shutil.which("nvcc") is None, reason="needs nvcc")
@pytest.mark.parametrize(("index", "status"), [("3", 0), ("i * at % 64", 1)])
def test_local_memory_fails_the_check(tmp_path, capsys, index, status):
    source = tmp_path / "lookup.cu"
    source.write_text(KERNEL % index)
    assert check_resources.main(["80"], [source]) == status
    printed = capsys.readouterr()
    assert "lookup" in printed.out
    assert ("lookup uses local memory on sm_80" in printed.err) == bool(status)
