import pytest
from support import run_python

BITMILL = "assert (bitmill.Linear(np.eye(256))(x) == x).all()"
OTHERS = """assert numba.njit(lambda a: a.sum())(x) == x.sum(); t = torch.from_numpy(x); assert (t @ t.T).max() > 0"""


@pytest.mark.parametrize("order", [(BITMILL, OTHERS), (OTHERS, BITMILL)])
def test_numba_and_pytorch_share_the_process(order, tmp_path):
    lines = ["import bitmill, numba, torch, numpy as np", "x = np.arange(65536.0).reshape(256, 256)", *order, *order]
    assert run_python("\n".join([*lines, "print('done')"]), BITMILL_CACHE_DIR=str(tmp_path)) == "done"
