"""meshcast against PyTorch and JAX on one GPU: python3 -m bench.gpu, from a built tree."""
