#!/usr/bin/env python3
"""Make the test SavedModels. It needs TensorFlow, jax and Keras.

Usage: make_saved_models.py [FOLDER]

Each gets an `expected.npz` with inputs, and with the outputs that TensorFlow itself gave for them.
"""

import os
import sys
from pathlib import Path

os.environ["KERAS_BACKEND"] = "jax"

import jax
import jax.numpy as jnp
import keras
import numpy as np
import tensorflow as tf
from jax.experimental import jax2tf

random = np.random.default_rng(0)
X = tf.TensorSpec([None, 4], tf.float32, name="x")


def convert(function, *shapes, **options):
    return jax2tf.convert(function, polymorphic_shapes=shapes, with_gradient=False, **options)


def variable(shape, dtype=tf.float32):
    return tf.Variable(tf.cast(random.uniform(1, 9, shape), dtype), trainable=False)


def many_dtypes(root):
    """Variables of many dtypes, cut into slices over several shards."""
    kinds = (tf.float32, tf.bfloat16, tf.int8, tf.uint8, tf.int32, tf.bool, tf.complex64)
    root.weights = [variable((4, 150), dtype) for dtype in kinds]
    apply = convert(lambda ws, x: sum(x @ jnp.real(w).astype(jnp.float32) for w in ws), None, "b, 4")
    policy = tf.train.experimental.MaxShardSizePolicy(max_shard_size=1500)
    return lambda x: apply(root.weights, x), tf.saved_model.SaveOptions(experimental_sharding_callback=policy)


def two_platform_orders(root):
    """Chained modules that number their platforms differently, and have private functions of the same name."""

    def add(step):
        choose = jax.jit(lambda x: jax.lax.platform_dependent(x, cpu=lambda x: x + step, default=lambda x: x - step))
        return lambda x: choose(x)

    first = convert(add(1.0), "b, 4", native_serialization_platforms=("cpu", "tpu", "cuda"))
    second = convert(add(10.0), "n, 4", native_serialization_platforms=("tpu", "cpu"))
    return lambda x: second(first(x) * 2.0), None


def tf_ops(root):
    """Every plain TensorFlow op that is supported, and a captured tensor."""
    captured, apply = tf.constant(random.normal(size=4), tf.float32), convert(jnp.sin, "b, 4")
    rows = convert(lambda x: x.sum(1, keepdims=True), "b, 4")

    def serve(x):
        y = tf.maximum(tf.minimum(apply(x / 2.0 - captured) + rows(x), 2.0), -tf.ones([1, 4]))
        z = tf.math.log(tf.sqrt(tf.exp(-y) + tf.nn.relu(y))) * tf.sigmoid(tf.tanh(y))
        return {"soft": tf.nn.softmax(z), "whole": tf.cast(10.0 * z, tf.int32)}

    return serve, None


def unknown_op(root):
    return lambda x: tf.math.cumsum(convert(jnp.sin, "b, 4")(x)), None


def assertion(root):
    def serve(x):
        tf.debugging.Assert(tf.constant(False), ["never"])
        return convert(jnp.sin, "b, 4")(x)

    return serve, None


def counter(root):
    root.count = variable(())

    def serve(x):
        result, count = convert(lambda count, x: (x + count, count + 1), None, "b, 4")(root.count, x)
        root.count.assign(count)
        return result

    return serve, None


def counter_as_index(root):
    """Each signature uses the counter where it could be folded away."""
    root.count = tf.Variable(1, trainable=False)
    uses = {
        "index": lambda y, count: y[:, count],
        "shape": lambda y, count: tf.tile(y, [1, count]),
        "range": lambda y, count: tf.range(count),
        "assertion": lambda y, count: (tf.debugging.Assert(count < 2, ["once"]), y)[1],
    }

    def stepping(use):
        def serve(x):
            count = root.count.read_value()
            root.count.assign(count + 1)
            return use(convert(jnp.sin, "b, 4")(x), count)

        return serve

    return {name: stepping(use) for name, use in uses.items()}, None


def unused_state(root):
    """Like the seed that Keras advances in a recurrent layer with dropout, even in inference."""
    root.seed = variable(())

    def serve(x):
        result, seed = convert(lambda seed, x: (jnp.sin(x), seed + 1), None, "b, 4")(root.seed, x)
        root.seed.assign(seed)
        return result

    return serve, None


def record(path, runs=True):
    x = random.normal(size=(3, 4)).astype(np.float32)
    if runs:
        loaded = tf.saved_model.load(path)
        np.savez(path / "expected.npz", x=x, **loaded.signatures["serving_default"](x=tf.constant(x)))
    (path / "fingerprint.pb").unlink(missing_ok=True)


def main(folder):
    # Debug locations would record this machine's paths.
    jax.config.update("jax_traceback_in_locations_limit", 0)
    refused = (unknown_op, assertion, counter, counter_as_index)
    for build in (many_dtypes, two_platform_orders, tf_ops, *refused, unused_state):
        root, path = tf.Module(), folder / build.__name__
        functions, options = build(root)
        traced = tf.nest.map_structure(lambda each: tf.function(each, input_signature=[X], autograph=False), functions)
        tf.saved_model.save(root, path, traced, options)
        record(path, runs=build not in refused)
    layers = [
        keras.layers.Dense(8),
        keras.layers.BatchNormalization(),
        keras.layers.Dropout(0.5),
        keras.layers.Dense(2),
    ]
    model = keras.Sequential([keras.Input((4,), name="x"), *layers])
    model.set_weights([random.uniform(0.5, 1.5, weight.shape) for weight in model.get_weights()])
    model.export(folder / "keras", verbose=False)
    record(folder / "keras")


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parents[1] / "tests" / "data" / "saved_models")
