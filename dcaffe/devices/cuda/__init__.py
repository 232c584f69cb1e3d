"""The CUDA device: PTX kernels, cuDNN and cuBLAS, replayed as graphs."""
