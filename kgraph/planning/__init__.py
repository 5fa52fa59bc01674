"""Problems, the choice of kernels for them, and the plans that run those kernels."""
