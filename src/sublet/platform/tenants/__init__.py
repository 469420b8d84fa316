"""Tenants, their keys and rate limits, and the audit log."""
