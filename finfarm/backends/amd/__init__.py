"""AMD GPUs: clang to compile, hip-python to run."""
