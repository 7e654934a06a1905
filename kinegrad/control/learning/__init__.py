"""Analytic policy gradients."""
