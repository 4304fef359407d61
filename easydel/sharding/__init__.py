"""Devices, meshes, and the one resolver that decides where each tensor goes."""
