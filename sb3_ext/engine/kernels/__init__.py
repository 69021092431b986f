"""The fused engine's compiled code.

A batch lies in a workspace whose rows are features and whose columns are samples, so torch's [out, in] weights are
used as they are, and every kernel handles a vector of samples at once in code that reads as if it handled one.
Kernels check no bounds: they see only arrays and offsets that `engine.workspace` and `engine.network` laid out.
"""
