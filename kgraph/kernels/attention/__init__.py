"""Attention's tile programs. The families of kernels, and their math, follow Composable Kernel's FMHA."""
