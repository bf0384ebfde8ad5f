"""Mixed precision where the hardware gains from it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import keras

_FIRST_BFLOAT16_GPU = (8, 0)


@contextmanager
def dtype_policy(name: str) -> Iterator[None]:
    """Layers made inside compute in this policy; `auto` picks the fastest."""
    before = keras.config.dtype_policy()
    keras.config.set_dtype_policy(policy_name(name))
    try:
        yield
    finally:
        keras.config.set_dtype_policy(before)


def policy_name(setting: str) -> str:
    return _fastest_policy() if setting == "auto" else setting


def _fastest_policy() -> str:
    if keras.backend.backend() == "jax":
        import jax

        # XLA's bfloat16 is slower than its float32 on a CPU.
        return "float32" if jax.default_backend() == "cpu" else "mixed_bfloat16"
    import tensorflow as tf

    if gpus := tf.config.list_physical_devices("GPU"):
        capability = tf.config.experimental.get_device_details(gpus[0]).get("compute_capability")
        if capability is None:
            return "float32"
        return "mixed_bfloat16" if capability >= _FIRST_BFLOAT16_GPU else "mixed_float16"
    cpu = Path("/proc/cpuinfo")
    return "mixed_bfloat16" if cpu.exists() and "_bf16" in cpu.read_text() else "float32"
