"""The vocabulary that CPU kernels are written in. Nothing outside this package names an instruction."""
