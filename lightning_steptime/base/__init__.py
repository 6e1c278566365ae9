"""Foundations: error containment, signal safety, patching, the device, messages between ranks, and private APIs."""
