"""Masked region modelling: datasets and collates."""
