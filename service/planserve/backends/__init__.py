"""Runs batches of tensors on a device."""
