"""The parts of analyze.py."""
