"""Invalid files with one plain meaning give what a valid file with that meaning gives."""

import numpy as np
import pytest

from opcheck.targets import api
from tests.support.models import parse, run_ort, write_model

IMAGE = "(float[1,1,3,3] x) => (float[1,1,a,b] y) <float[1,1,1,1] w = {2}, float[4] s = {1,1,2,2}>"
ML = '<ir_version: 8, opset_import: ["" : 17, "ai.onnx.ml" : 3]> (float[1,1,3,3] x) =>'
CROP = "i = Constant<value_ints=[0,0,-1,1,0,0,0,0]>() c = Pad(x, i) y = Conv(c, w)"
LINE = "f = Flatten(x) {} = ai.onnx.ml.LinearRegressor<coefficients=[1.0,2,3,4,5,6,7,8,9]>(f)"
CASES = {
    "negative pads": (IMAGE, "y = Conv<pads=[-1,1,0,0]>(x, w)", CROP),
    "a foreign mode": (IMAGE, *(f'y = Resize<mode="{m}linear">(x, "", s)' for m in ("bi", ""))),
    "a redefined name": (
        IMAGE,
        "y = Sin(x) t = Exp(y) y = Neg(t)",
        "u = Sin(x) t = Exp(u) y = Neg(t)",
    ),
    "a declared double": (
        f"{ML} (double[1,1] y)",
        LINE.format("y"),
        LINE.format("n") + " y = Cast<to=11>(n)",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_promised_fix_gives_the_twins_values(tmp_path, name):
    head, broken, twin = CASES[name]
    model = write_model(tmp_path, f"{head} {{ {broken} }}")
    (finding,) = api.scan(model, "cpu").targets[0].findings
    result = api.patch(model, "cpu")
    assert result.exit_code == 0 and finding.fix in [fix.name for fix in result.fixes]
    assert "onnxruntime" not in result.verification.reference  # which does not load the original
    feeds = {"x": np.arange(9, dtype=np.float32).reshape(1, 1, 3, 3)}
    expected = run_ort(parse(f"{head} {{ {twin} }}"), feeds)
    np.testing.assert_array_equal(run_ort(result.output, feeds), expected, strict=True)
