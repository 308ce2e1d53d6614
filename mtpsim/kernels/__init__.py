"""CPU kernels, compiled at first use by the LLVM inside numba. They know nothing of decoding."""
