"""Frit, a compiler and runtime for JAX. Select it with ``JAX_PLATFORMS=frit``."""

from frit._explain import Call, Copy, Explanation, Kernel, explain, profile

__all__ = ["Call", "Copy", "Explanation", "Kernel", "explain", "profile"]
