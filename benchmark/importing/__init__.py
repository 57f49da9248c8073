"""The parts of import_frames.py."""
