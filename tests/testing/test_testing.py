"""`callmodule.testing` and the pytest plugin find planted bugs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import DATA, NEGATE, exported, model_of, refused

from callmodule.testing import ExportFailure, check_export


def failure(*arguments, **options):
    with pytest.raises(ExportFailure) as caught:
        check_export(*arguments, **options)
    return caught.value


def planted(condition, *shapes, **options):
    """The export of `-x`, wrong where `condition` holds of its shape."""
    return exported(lambda x: jnp.where(condition(*map(jnp.asarray, x.shape)), x + 1, -x), *shapes, **options)


@pytest.mark.slow
def test_the_shapes_that_are_tried():
    tried = check_export(exported(lambda x: -x, "b, s", constraints=["b <= 40", "s >= 2"]), np.negative)
    pairs = [(sizes["b"], sizes["s"]) for sizes in tried]
    assert pairs[0] == (1, 2) and {(40, 2), (3, 3), (3, 5), (5, 3), (8, 8)} <= set(pairs)
    tried = check_export(
        exported(lambda x: -x, "n", constraints=["mod(n, 64) == 0", "n >= 100", "n <= 256"]), np.negative
    )
    assert {128, 256} <= {sizes["n"] for sizes in tried} <= {128, 192, 256}
    assert check_export(exported(lambda x: -x, "2"), np.negative) == [{}]
    assert len(check_export(NEGATE, np.negative)) > 3


@pytest.mark.parametrize(
    ("condition", "smallest"),
    [
        (lambda b, s: s == 1, {"b": 1, "s": 1}),
        (lambda b, s: (s == 1) & (b > 1), {"b": 2, "s": 1}),
        (lambda b, s: (b % 2 == 1) & (b > 1), {"b": 3, "s": 1}),
        (lambda b, s: b < s, {"b": 1, "s": 2}),
        (lambda b, s: s >= 6, {"b": 1, "s": 6}),
        (lambda b, s: b == 100, {"b": 100, "s": 1}),
    ],
)
def test_the_smallest_failing_shape_and_how_to_repeat_it(condition, smallest):
    data = planted(condition, "b, s", constraints=["b <= 100"])
    found = failure(data, np.negative, seed=4)
    assert found.sizes == smallest and f"shapes=[{smallest}], seed=4" in str(found)
    assert str(failure(data, np.negative, shapes=[smallest], seed=4)) == str(found)


@pytest.mark.parametrize(
    ("branch", "message"),
    [
        (jnp.sin, "elements differ"),
        (lambda x: jax.ffi.ffi_call("lapack_strsm_ffi", x)(x), "lapack_strsm_ffi, which tpu does not have"),
    ],
)
def test_a_bug_in_the_tpu_branch_alone(branch, message):
    def function(x):
        return jax.lax.platform_dependent(x, tpu=branch, default=jnp.negative)

    found = str(failure(exported(function, "3", platforms=("cpu", "cuda", "tpu")), np.negative))
    assert "in the branch for tpu" in found and message in found


def test_each_platform_may_use_its_own_kernels():
    data = exported(lambda x: jnp.linalg.eigvalsh(x + x.T), "3, 3", platforms=("cpu", "cuda", "tpu"))
    assert check_export(data, lambda x: np.linalg.eigvalsh(x + x.T), tolerance=1e-3) == [{}]


def test_shapes_that_must_be_refused():
    assert "break b <= 8" in str(failure(exported(lambda x: -x, "b"), np.negative, constraints=["b <= 8"]))
    unchecked = model_of(lambda x, y: (-x, y), "b", "b", disabled_checks=["shape_assertions"])
    assert "break the signature" in str(failure(unchecked, lambda x, y: (-x, y)))


def test_trees_ranges_and_a_reference_in_wider_types():
    seen = []

    def reference(ids, x):
        seen.append((ids.min(), ids.max(), x.min()))
        return {"n": ids.sum(), "log": np.log(x.astype("f8"))}

    data = exported(lambda ids, x: {"n": ids.sum(), "log": jnp.log(x)}, ("b", "int32"), "b")
    check_export(data, reference, ranges={"arg0": (100, 101), 1: (2, 3)})
    assert (min(seen)[0], max(seen)[1]) == (100, 101) and min(low for *_, low in seen) >= 2
    assert "must be a dict" in str(failure(data, lambda ids, x: (ids, x)))
    assert "shapes differ" in str(failure(NEGATE, lambda x: -x[None]))
    with refused("needs a reference"):
        check_export(data)


@pytest.mark.slow
def test_recording_from_the_command_line(pytester):
    pytester.makepyfile(test_model="def test_it(check_export):\n    check_export('model')")
    (pytester.path / "model").write_bytes(NEGATE)
    missing = pytester.runpytest_subprocess()
    missing.assert_outcomes(failed=1)
    assert "--callmodule-record" in missing.stdout.str()
    pytester.runpytest_subprocess("--callmodule-record").assert_outcomes(passed=1)
    recorded = pytester.path / "recorded" / "test_model" / "test_it.npz"
    check_export(NEGATE, recorded=recorded)
    (pytester.path / "model").write_bytes(changed := NEGATE.replace(b"negate", b"abs"))
    pytester.runpytest_subprocess("--callmodule-record").assert_outcomes(failed=1)
    pytester.runpytest_subprocess("--callmodule-update").assert_outcomes(passed=1)
    check_export(changed, recorded=recorded)


def test_a_recording_of_format_version_1_opens():
    assert len(check_export(NEGATE, recorded=DATA / "recorded-v1.npz")) == 6
    assert failure(NEGATE.replace(b"negate", b"abs"), recorded=DATA / "recorded-v1.npz").sizes == {"?": 1}
