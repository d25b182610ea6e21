#!/usr/bin/env python3
"""Compare our TensorFlow ops with TensorFlow's CPU kernels, on the cases of tests/tf_cases.py. It needs tensorflow.

Usage: check_tf_ops.py SEED [FAMILY...]   every dtype; what TensorFlow rejects for its values must be refused
       check_tf_ops.py record             writes the results that tests/formats/test_tf_ops.py expects
"""

import gzip
import inspect
import json
import os
import sys
import tempfile
from pathlib import Path

os.environ.update(TF_ENABLE_ONEDNN_OPTS="0", TF_CPP_MIN_LOG_LEVEL="3")
sys.path.append(str(Path(__file__).parents[1] / "tests"))

import numpy as np
import tensorflow as tf
import tf_cases
from tensorflow.python.framework import op_def_registry

import callmodule

RECORDED = Path(__file__).parents[1] / "tests/data/saved_models/ops.json.gz"


def reference(case):
    """A list of results, which is empty if TensorFlow rejects the operands. None if it has no kernel for them."""
    function, operands, arguments = getattr(tf.raw_ops, case.op), list(map(tf.constant, case.operands)), {}
    parameters = op_def_registry.get(case.op).input_arg
    for at, (name, parameter) in enumerate(zip(inspect.signature(function).parameters, parameters, strict=False)):
        count = len(operands) - len(parameters[at + 1 :]) if parameter.number_attr else 1
        arguments[name], operands = operands[:count] if parameter.number_attr else operands[0], operands[count:]
    arguments |= {"axis" if name == "squeeze_dims" else name: value for name, value in case.attributes.items()}
    try:
        results = function(**arguments)
    except (tf.errors.NotFoundError, tf.errors.UnimplementedError, tf.errors.InternalError):
        return None
    except tf.errors.InvalidArgumentError as error:
        return None if "allowed values" in error.message else []
    return [np.asarray(each.numpy()) for each in tf.nest.flatten(results)]


def faults(pairs, mode, folder):
    """A batch that is refused is halved, to find the case."""
    cases, expected = zip(*pairs, strict=True)
    try:
        results = tf_cases.run(cases, [len(each) or 1 for each in expected], mode, folder)
    except callmodule.CallModuleError as error:
        if len(pairs) > 1:
            yield from (fault for half in (pairs[::2], pairs[1::2]) for fault in faults(half, mode, folder))
        elif expected[0]:
            yield f"{cases[0]}: refused: {error!s:.200}"
        return
    for case, ours, theirs in zip(cases, results, expected, strict=True):
        if fault := tf_cases.difference(case.op, ours, theirs) if theirs else "TensorFlow rejects it":
            yield f"{case}: {fault}"


def check(seed, families):
    count = 0
    with tempfile.TemporaryDirectory() as folder:
        for family in families:
            pairs = [(case, reference(case)) for case in getattr(tf_cases.Cases(seed), family)()]
            valid, invalid = [pair for pair in pairs if pair[1]], [pair for pair in pairs if pair[1] == []]
            print(f"{family}: {len(valid)} cases, and {len(invalid)} that TensorFlow rejects", flush=True)
            batches = [valid[at : at + 32] for at in range(0, len(valid), 32)] + [[pair] for pair in invalid]
            for mode in tf_cases.MODES:
                for fault in (fault for batch in batches for fault in faults(batch, mode, Path(folder))):
                    print(f"  {mode}: {fault}", flush=True)
                    count += 1
    return count


def record():
    def stored(results):
        return results and [[each.dtype.name, each.shape, each.tobytes().hex()] for each in results]

    families = {family: [stored(reference(case)) for case in tf_cases.recorded(family)] for family in tf_cases.FAMILIES}
    RECORDED.write_bytes(gzip.compress(json.dumps(families).encode(), mtime=0))


if __name__ == "__main__":
    if sys.argv[1] == "record":
        record()
    else:
        sys.exit(check(int(sys.argv[1]), sys.argv[2:] or tf_cases.FAMILIES) > 0)
