"""The parts of speed.py and check_gpu.py."""
