"""Estimators, significance tests and the regression gate, as functions of arrays."""
