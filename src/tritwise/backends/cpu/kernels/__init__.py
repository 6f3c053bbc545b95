"""The kernels. Each function here makes one, for `compiler.compiled`, from compile-time constants."""
