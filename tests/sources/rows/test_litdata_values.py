import struct

import numpy as np
import pytest

from formatbench.sources.rows.decoding.litdata_values import get_decoder


@pytest.mark.parametrize("byte_order", "<>")
@pytest.mark.parametrize(("type_code", "dtype"), [(0, "float32"), (11, "uint8")])
@pytest.mark.parametrize("shape", [(), (2, 3)])
def test_tensor_headers_have_either_byte_order(byte_order, type_code, dtype, shape):
    """LitData 0.2.45 writes little-endian headers, and current releases big-endian ones."""
    expected = np.full(shape, 7, dtype)
    header = struct.pack(f"{byte_order}{2 + len(shape)}I", type_code, len(shape), *shape)
    actual = get_decoder("tensor", "")(header + expected.tobytes())
    np.testing.assert_array_equal(actual, expected, strict=True)
