"""NVIDIA GPUs: NVRTC compiles, and the driver API launches."""
