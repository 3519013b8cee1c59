"""The base classes, critics and return estimators that several algorithms share."""
