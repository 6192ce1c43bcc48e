"""The steps of real-gpu.py."""
